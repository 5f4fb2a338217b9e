// Quarto's engine for the book. `engine.py` executes the stale pages and returns
// notebooks, which are converted as by the Jupyter engine. Quarto's own caches are not used: freeze
// misses parameters, includes and lib/, and jupyter-cache drops inline expressions.
import { existsSync, linkSync, mkdirSync, readdirSync, rmSync, statSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

let quarto;
let backup; // {source, target, isReplaced, onSuccess}: the output directory before this render, as hard links
let build; // {renderId, directory, waitForPage}: the notebooks of the current render
let isWatching = false;

function linkTree(source, target) {
  mkdirSync(target, { recursive: true });
  for (const entry of readdirSync(source, { withFileTypes: true })) {
    const [from, to] = [join(source, entry.name), join(target, entry.name)];
    if (entry.isDirectory()) linkTree(from, to);
    else if (!existsSync(to)) linkSync(from, to);
  }
}

// Quarto empties the output directory before any page or hook runs.
function backUpOutput(project) {
  if (backup || Deno.args[0] !== "render") return;
  backup = { source: project.getOutputDirectory(), target: join(project.dir, ".quarto", "last-book") };
  rmSync(backup.target, { recursive: true, force: true });
  if (existsSync(join(backup.source, "index.html"))) linkTree(backup.source, backup.target);
  addEventListener("unload", () => {
    // After a failure, Quarto still moves the pages that it has converted.
    if (Deno.exitCode && backup.isReplaced) rmSync(backup.source, { recursive: true, force: true });
    // The post-render hook writes this file last.
    if (existsSync(join(backup.source, "maths.ttf")) && !Deno.exitCode) backup.onSuccess?.();
    restoreOutput();
    rmSync(backup.target, { recursive: true, force: true });
  });
}

function restoreOutput() {
  const isLost = backup && existsSync(backup.target) && !existsSync(join(backup.source, "index.html"));
  if (isLost) linkTree(backup.target, backup.source);
}

// A preview watches only pages and configuration files. This file is one of the latter.
async function watchDependencies(projectDirectory) {
  isWatching = true;
  const directories = ["lib", "chapters", "data"].map((name) => join(projectDirectory, name));
  const files = readdirSync(projectDirectory).map((name) => join(projectDirectory, name));
  const isDependency = (path) => /(\.py|\.csv|\.yml|\.parquet|\.md|\/_[^/]*\.qmd|(?<!engine)\.js)$/.test(path);
  for await (const event of Deno.watchFs([...directories.filter(existsSync), ...files.filter(isDependency)])) {
    if (event.kind !== "access" && event.paths.some(isDependency)) {
      Deno.utimeSync(fileURLToPath(import.meta.url), new Date(), new Date());
    }
  }
}

// Quarto reads `-P name:060` as octal. Such a value is passed on as it was typed.
function getParameters(options) {
  const parameters = { ...options.params };
  for (const argument of Deno.args) {
    const [, name, value] = argument.match(/^(?:-P|--execute-param=)?(\w+)[:=](.*(?<![\d.])0\d.*)$/) ?? [];
    if (name in parameters && typeof parameters[name] !== "string") parameters[name] = value;
  }
  return parameters;
}

// Starts `engine.py`, and waits for the requested page. In a full render, later pages execute on.
async function buildPages(options, name) {
  const isEmptied = backup && !existsSync(join(backup.source, "index.html"));
  const isFullRender = isEmptied && name === "index" && !build.waitForPage && !Deno.args.some((each) => each.endsWith(".qmd"));
  restoreOutput(); // The last book stays in place if the build fails or is killed.
  const sources = isFullRender && listFiles(options.projectDir, [backup.source, join(options.projectDir, "_results")]);
  const [python] = await quarto.jupyter.pythonExec();
  const child = new Deno.Command(python, {
    args: ["-P", join(dirname(fileURLToPath(import.meta.url)), "engine.py")],
    env: { PLANEWISE_PROJECT: options.projectDir },
    stdin: "piped",
    stdout: "piped",
  }).spawn();
  const request = {
    page: Deno.realPathSync(options.target.source),
    parameters: getParameters(options),
    output_directory: build.directory,
  };
  const writer = child.stdin.getWriter(); // Left open: the child exits when it closes.
  await writer.write(new TextEncoder().encode(JSON.stringify(request) + "\n"));
  const reader = child.stdout.pipeThrough(new TextDecoderStream()).getReader();
  let finishedPages = "";
  build.waitForPage = async (page) => {
    while (!isFullRender || !finishedPages.split(/\s/).slice(0, -1).includes(page)) {
      const { value, done } = await reader.read();
      if (done) return finishBuild();
      finishedPages += value;
    }
  };
  async function finishBuild() {
    build.waitForPage = () => {};
    const { success } = await child.status;
    await writer.close().catch(() => {});
    if (!success) throw Object.assign(new Error("The book's pages could not be executed."), { stack: "" });
    if (!isFullRender) return;
    exitIfUpToDate(options, sources);
    rmSync(backup.source, { recursive: true, force: true });
    mkdirSync(backup.source);
  }
  if (isFullRender) backup.isReplaced = true;
  await build.waitForPage(name);
}

// Lists the path, size and modification time of each file that is not hidden or compiled.
function listFiles(directory, excluded = []) {
  if (!existsSync(directory)) return [];
  return readdirSync(directory, { withFileTypes: true }).flatMap((entry) => {
    const path = join(directory, entry.name);
    if (/^(\.|__pycache__)/.test(entry.name) || excluded.includes(path) || !existsSync(path)) return [];
    return entry.isDirectory() ? listFiles(path, excluded) : [`${path} ${statSync(path).size} ${statSync(path).mtimeMs}`];
  }).sort();
}

// Quarto cannot skip Pandoc for single pages. So end the render if it would reproduce the last book.
function exitIfUpToDate(options, sources) {
  const stampPath = join(options.projectDir, ".quarto", "last-render.json");
  const command = [Deno.args, Deno.env.get("QUARTO_PROFILE"), statSync(fileURLToPath(Deno.mainModule)).mtimeMs];
  const inputs = [command, sources, listFiles(join(options.projectDir, "_results", ".pages"))];
  const describeRender = () => JSON.stringify([inputs, listFiles(backup.source)]);
  if (existsSync(stampPath) && Deno.readTextFileSync(stampPath) === describeRender()) {
    if (!options.quiet) console.error("The book is up to date.");
    options.project.cleanup();
    rmSync(options.tempDir.match(/^.*quarto-session[^/]*/)?.[0] ?? options.tempDir, { recursive: true, force: true });
    Deno.exit(0);
  }
  rmSync(stampPath, { force: true });
  backup.onSuccess = () => Deno.writeTextFileSync(stampPath, describeRender());
}

// Replaces each large raw HTML block, such as a widget, by a key that is expanded after Pandoc.
function extractWidgets(markdown, preserved) {
  return markdown.replace(/^```\{=html\}\n([^]*?)\n```$/gm, (block, html) => {
    if (html.length < 50_000) return block;
    const key = `<!-- widget ${crypto.randomUUID()} -->`;
    preserved[key] = html;
    return "```{=html}\n" + key + "\n```";
  });
}

async function executePage(options) {
  const { format, target } = options;
  if (options.previewServer && !isWatching) watchDependencies(options.projectDir);
  const renderId = dirname(options.tempDir); // Each render has its own temporary directory.
  if (build?.renderId !== renderId) build = { renderId, directory: options.tempDir };
  const name = basename(target.source, ".qmd");
  const path = join(build.directory, `${name}.ipynb`);
  await build.waitForPage?.(name);
  if (!existsSync(path)) await buildPages(options, name);
  const assets = quarto.jupyter.assets(target.input, format.pandoc.to);
  const result = await quarto.jupyter.toMarkdown(quarto.jupyter.fromJSON(Deno.readTextFileSync(path)), {
    executeOptions: options,
    language: "python",
    assets,
    execute: format.execute,
    keepHidden: format.render["keep-hidden"],
    toHtml: quarto.format.isHtmlCompatible(format),
    toLatex: quarto.format.isLatexOutput(format.pandoc),
    toMarkdown: quarto.format.isMarkdownOutput(format),
    figFormat: format.execute["fig-format"],
    figDpi: format.execute["fig-dpi"],
  });
  const preserved = { ...result.htmlPreserve };
  return {
    engine: "planewise",
    markdown: extractWidgets(result.cellOutputs.map((output) => output.markdown).join(""), preserved),
    supporting: [join(assets.base_dir, assets.supporting_dir)],
    filters: [],
    pandoc: result.pandoc,
    includes: quarto.jupyter.resultIncludes(options.tempDir, result.dependencies),
    preserve: preserved,
    postProcess: Object.keys(preserved).length > 0,
  };
}

export default {
  name: "planewise",
  defaultExt: ".qmd",
  canFreeze: false,
  generatesFigures: true,
  init: (api) => (quarto = api),
  defaultYaml: () => [],
  defaultContent: () => [],
  validExtensions: () => [".qmd"],
  claimsFile: () => false,
  claimsLanguage: (language) => language === "python",
  launch(project) {
    backUpOutput(project);
    return {
      name: "planewise",
      canFreeze: false,
      markdownForFile: async (file) => quarto.mappedString.fromFile(file),
      partitionedMarkdown: async (file) => quarto.markdownRegex.partition(Deno.readTextFileSync(file)),
      async target(file, _quiet, markdown = quarto.mappedString.fromFile(file)) {
        return { source: file, input: file, markdown, metadata: quarto.markdownRegex.extractYaml(markdown.value) };
      },
      execute: executePage,
      dependencies: async () => ({ includes: {} }),
      async postprocess({ target, output, preserve }) {
        const path = resolve(dirname(target.input), output);
        const expandKey = (html, key) => html.replace(key, () => preserve[key]);
        Deno.writeTextFileSync(path, Object.keys(preserve).reduce(expandKey, Deno.readTextFileSync(path)));
      },
    };
  },
};

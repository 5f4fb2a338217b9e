// Functions that all widgets share. explorer.py prepends this file to each widget's script.

async function decompressBase64(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

function appendElement(parent, tag, properties = {}, style = "") {
  const child = Object.assign(document.createElement(tag), properties);
  child.style.cssText = style;
  return parent.appendChild(child);
}

function appendMenu(parent, title, options, onchange) {
  const style = "margin:0 1em .4em 0;display:inline-block";
  const label = appendElement(parent, "label", { textContent: `${title} ` }, style);
  const select = appendElement(label, "select", { onchange }, "max-width:16em");
  for (const textContent of options) appendElement(select, "option", { textContent });
  return select;
}

function appendLegend(parent, names, colors) {
  const legend = appendElement(parent, "div", {}, "margin:.4em 0");
  names.forEach((name, i) => {
    const entry = appendElement(legend, "span", {}, "margin-right:.9em;display:inline-block");
    appendElement(entry, "span", { textContent: "■ " }, `color:rgb(${colors[i]})`);
    entry.append(name);
  });
  return legend;
}

function defineElement(name, build) {
  if (customElements.get(name)) return;
  customElements.define(name, class extends HTMLElement {
    async connectedCallback() {
      if (this.started) return;
      this.started = true;
      this.style.cssText = "display:block;font:14px system-ui,sans-serif;text-align:left";
      await build(this, await (await decompressBase64(this.dataset.json)).json());
      this.dataset.ready = "yes";
    }
  });
}

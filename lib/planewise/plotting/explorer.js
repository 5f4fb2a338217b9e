// The map explorer. Images are stored by slider step, then by pixel row from the bottom.

defineElement("planewise-explorer", async (root, metadata) => {
  const CANVAS_SIZE = 640, MISSING_BYTE = 255, MAX_LISTED_FEATURES = 16;
  const MARK_SYMBOLS = ["◯", "◇", "×"];  // In the order of metadata.markNames.
  const UNFOCUSED_COLOR = [204, 204, 204], MAX_DOT_SCALE = 25;
  const DIAMOND = [[8, 0], [0, 8], [-8, 0], [0, -8]];
  const arrays = {};
  for (const [name, type] of Object.entries(metadata.types)) {
    arrays[name] = new globalThis[type](await (await decompressBase64(root.dataset[name])).arrayBuffer());
  }
  const [rows, columns] = metadata.shape, nPixels = rows * columns, nSteps = metadata.steps.length;
  const hasValues = "features" in metadata;  // False if only previews describe the samples.
  const nFeatures = metadata.features?.length, rank = arrays.basis?.length / nFeatures;
  const nDisplayed = metadata.index.length, isImage = metadata.image?.length > 0;
  const nLatticeNodes = hasValues && arrays.lattice[0] * arrays.lattice[1];
  for (let i = 0; i < arrays.coefficients?.length; i++) {
    if (i % nLatticeNodes) arrays.coefficients[i] += arrays.coefficients[i - 1];
  }
  const hasManyClasses = metadata.listedClasses.length > metadata.palette.length;
  const confidenceName = metadata.hasProbabilities ? "confidence" : "uncalibrated score";
  const focus = new Set(metadata.focus);

  const formatNumber = (value, digits = 4) => Number(value.toPrecision(digits)).toString();
  const clamp = (value, last) => Math.max(0, Math.min(last, value));
  const computeZoneColor = (color, confidence = 1) => color.map((c) => 255 - (0.2 + 0.4 * confidence) * (255 - c));
  const appendLine = (parent, textContent, style = "") => appendElement(parent, "div", { textContent }, style);
  const NOTE_STYLE = "color:#555;font-size:12px", WARNING_STYLE = "color:#b00000;font-weight:600";
  const IMAGE_STYLE = "width:100%;max-width:140px;image-rendering:pixelated;display:block";
  const BUTTON_STYLE = "margin:0 .4em .4em 0;padding:.3em .6em;font:inherit";
  const appendButton = (parent, textContent, onclick, style = BUTTON_STYLE) => {
    return appendElement(parent, "button", { type: "button", textContent, onclick }, style);
  };

  const layerMenu = appendMenu(root, "Layer", ["classes", ...metadata.layers.map((entry) => entry.title)], drawMap);
  const focusOptions = ["add a class…", ...metadata.listedClasses.map((index) => metadata.classes[index])];
  const focusMenu = appendMenu(root, "Focus", focusOptions, () => {
    // Arrow keys change a closed menu at each step, so its class stays provisional until it loses focus.
    focus.delete(provisionalClass);
    const index = metadata.listedClasses[focusMenu.selectedIndex - 1];
    provisionalClass = focus.has(index) ? undefined : index;
    if (index !== undefined) focus.add(index);
    drawMap();
  });
  focusMenu.onblur = focusMenu.onpointerdown = () => {
    provisionalClass = undefined;
    focusMenu.selectedIndex = 0;
  };
  const samplesLabel = appendElement(root, "label", {}, "margin-right:1em;white-space:nowrap");
  const samplesCheckbox = appendElement(samplesLabel, "input", { type: "checkbox", checked: true, onchange: drawMap });
  samplesLabel.append(" samples");
  const buttons = appendElement(root, "span", {}, "display:inline-block");
  appendButton(buttons, "Previous sample", () => selectAdjacentSample(-1)).disabled = !nDisplayed;
  appendButton(buttons, "Next sample", () => selectAdjacentSample(1)).disabled = !nDisplayed;
  const hasTexts = metadata.previews && !metadata.hasThumbnails;
  const searchForm = appendElement(root, "form", { onsubmit: findSample }, "display:inline-block");
  const placeholder = hasTexts ? "row number or text" : "row number";
  const searchBox = appendElement(
    searchForm, "input", { type: "search", placeholder, ariaLabel: `Find a sample by ${placeholder}` },
    `${BUTTON_STYLE};width:12em`,
  );
  appendElement(searchForm, "button", { textContent: "Find" }, BUTTON_STYLE);
  const searchStatus = appendElement(searchForm, "span", { role: "status" }, NOTE_STYLE);
  const sliderLabel = appendElement(root, "label", {}, "margin-bottom:.4em");
  sliderLabel.style.display = nSteps > 1 ? "block" : "none";
  const slider = appendElement(
    sliderLabel, "input", { type: "range", min: 0, max: nSteps - 1, value: 0, oninput: drawMap },
    "vertical-align:middle;margin-right:.6em",
  );
  const stepName = appendElement(sliderLabel, "span");
  const legend = appendElement(root, "div", { className: "legend" }, "overflow-wrap:anywhere");
  const container = appendElement(root, "div", {}, "display:flex;flex-wrap:wrap;gap:1em;align-items:flex-start");
  const ariaLabel = "Decision map. Arrow keys move by a pixel, or with Shift by ten.";
  const canvas = appendElement(
    container, "canvas", { width: CANVAS_SIZE, height: CANVAS_SIZE, tabIndex: 0, role: "application", ariaLabel },
    "flex:3 1 300px;min-width:0;max-width:480px;outline-offset:2px;box-shadow:0 0 0 1px #888;" +
      "cursor:crosshair;touch-action:pan-y pinch-zoom",
  );
  // A fixed height prevents layout shifts when the panels' contents change.
  const panels = appendElement(
    container, "div", { ariaLive: "polite", tabIndex: 0 },
    "flex:2 1 280px;display:flex;gap:.8em;overflow:auto;overflow-wrap:anywhere;font-size:13px;" +
      `height:480px`,
  );
  const [pixelPanel, samplePanel] = ["pixel", "real-sample"].map((className) => {
    return appendElement(panels, "div", { className }, "flex:1 1 0;min-width:0");
  });
  const help = appendElement(root, "div", {}, `margin-top:.5em;${NOTE_STYLE}`);
  const context = canvas.getContext("2d");
  let background, row = rows >> 1, column = columns >> 1, selectedSample = -1, provisionalClass, colors;

  function getImage(name) {
    const start = (metadata.images.indexOf(name) * nSteps + +slider.value) * nPixels;
    return arrays.images.subarray(start, start + nPixels);
  }

  function drawMap() {
    const step = metadata.steps[slider.value], layer = metadata.layers[layerMenu.selectedIndex - 1];
    colors = metadata.colors.map((color) => (focus.size ? UNFOCUSED_COLOR : color));
    [...focus].forEach((index, i) => {
      colors[index] = hasManyClasses ? metadata.palette[i % metadata.palette.length] : metadata.colors[index];
    });
    drawPixels(slider.value * nPixels, layer);
    if (samplesCheckbox.checked) drawSamples(step);
    if (selectedSample >= 0 && !isSampleVisible(selectedSample)) selectedSample = -1;
    if (layer || metadata.needsZoneLabels) drawZoneLabels(step);
    background = context.getImageData(0, 0, CANVAS_SIZE, CANVAS_SIZE);
    stepName.textContent = step.name;
    drawLegend(step, layer);
    updateSelection();
  }

  function drawLegend(step, layer) {
    legend.replaceChildren();
    const listed = focus.size ? [...focus] : hasManyClasses ? [] : metadata.listedClasses;
    const names = listed.map((index) => metadata.classes[index]);
    const entries = appendLegend(legend, names, listed.map((index) => computeZoneColor(colors[index])));
    if (focus.size) {
      appendButton(entries, "Show all classes", () => {
        focus.clear();
        focusMenu.focus({ preventScroll: true });
        focusMenu.onblur();
        drawMap();
      });
    } else if (hasManyClasses) entries.append(`${metadata.listedClasses.length} classes; distant zones share colors.`);
    if (layer) {
      const ticks = [0, 0.5, 1].map((t) => formatNumber(layer.low + t * (layer.high - layer.low)));
      appendLegend(legend, ticks, [0, 127, 254].map((i) => metadata.colormap[i])).prepend(`${layer.title}: `);
    }
    const notes = Object.keys(step.marks).map((name) => `${MARK_SYMBOLS[metadata.markNames.indexOf(name)]} ${name}.`);
    if (step.isComparison) notes.push("Striped: the other model's zone, where the two differ.");
    if (metadata.images.includes("extrapolation")) notes.push("Hatched: extrapolation.");
    if (arrays.outside?.some(Boolean)) notes.push("Dotted: a value is outside the data's range.");
    if (nDisplayed < metadata.nSamples) notes.push(`${nDisplayed} of ${metadata.nSamples} samples are shown.`);
    if (step.counts.some((count) => count > 1)) {
      notes.push("A larger dot holds several samples, and its arc is their marked share. Tap it again or press Enter.");
    }
    notes.push("Point, tap or use the arrow keys; a click holds the selection. The buttons visit the marked samples first.");
    help.textContent = notes.join(" ");
  }

  function drawPixels(start, layer) {
    const values = getImage(layer?.name ?? "confidence");
    const extrapolation = metadata.images.includes("extrapolation") && getImage("extrapolation");
    const imageData = context.createImageData(CANVAS_SIZE, CANVAS_SIZE);
    const fills = Array.from(values, (value, pixel) => {
      if (layer) return metadata.colormap[value];
      return computeZoneColor(colors[arrays.zones[start + pixel]], value / 254);
    });
    for (let y = 0; y < CANVAS_SIZE; y++) for (let x = 0; x < CANVAS_SIZE; x++) {
      const first = Math.floor((CANVAS_SIZE - 0.5 - y) * rows / CANVAS_SIZE) * columns;
      const offset = 4 * (y * CANVAS_SIZE + x);
      const pixel = first + Math.floor((x + 0.5) * columns / CANVAS_SIZE);
      const other = arrays.others[start + pixel];
      const striped = other !== arrays.zones[start + pixel] && (CANVAS_SIZE + x - y) % 10 < 4;
      const color = striped ? colors[other] : fills[pixel];
      const isBoundary = (layer || hasManyClasses) && isOnBoundary(start, pixel);
      let shade = extrapolation && extrapolation[pixel] && (x + y) % 10 === 0 ? 0.7 : 1;
      if (arrays.outside?.[start + pixel] && x % 8 < 2 && y % 8 < 2) shade = 0.45;
      for (let c = 0; c < 3; c++) imageData.data[offset + c] = isBoundary ? 255 : color[c] * shade;
      imageData.data[offset + 3] = 255;
    }
    context.putImageData(imageData, 0, 0);
  }

  function isOnBoundary(start, pixel) {
    const offset = start + pixel, differs = (step) => arrays.zones[offset - step] !== arrays.zones[offset];
    return (pixel % columns && differs(1)) || (pixel >= columns && differs(columns));
  }

  function isSampleVisible(sample) {
    const classIndices = [metadata.steps[slider.value].classIndices[sample], getPredictedClass(sample)];
    return samplesCheckbox.checked && (!focus.size || classIndices.some((index) => focus.has(index)));
  }

  function getPredictedClass(sample) {
    return arrays.predicted[slider.value * nDisplayed + sample];
  }

  function listVisibleSamples() {
    return [...metadata.index.keys()].filter(isSampleVisible);
  }

  function listCoincidentSamples(sample) {
    const { dots } = metadata.steps[slider.value];
    return listVisibleSamples().filter((other) => dots[other] === dots[sample]);
  }

  // A dot's area grows with its number of samples. Radii are in canvas pixels.
  function computeRadii({ counts }) {
    const increment = Math.min(1, MAX_DOT_SCALE / Math.max(...counts));
    return counts.map((count) => (nDisplayed > 1500 ? 2.5 : 3.5) * Math.sqrt(1 + increment * (count - 1)));
  }

  // Marked samples come first in the list, so iterate in reverse to draw them on top.
  function drawSamples(step) {
    const radii = computeRadii(step), dots = new Map();
    for (const i of listVisibleSamples().reverse()) {
      if (!dots.has(step.dots[i])) dots.set(step.dots[i], []);
      dots.get(step.dots[i]).push(i);
    }
    for (const samples of dots.values()) {
      const [i] = samples, x = step.points[i][0] * CANVAS_SIZE, y = (1 - step.points[i][1]) * CANVAS_SIZE;
      const shares = metadata.markNames.map((name) => step.markCounts[name]?.[i] / step.counts[i] || 0);
      const [errorShare, flipShare, misdrawnShare] = shares, markedShare = errorShare || flipShare;
      const radius = radii[i] + (errorShare === 1 ? 2 : 0), outline = new Path2D();
      if (flipShare && step.counts[i] === 1) for (const [dx, dy] of DIAMOND) outline.lineTo(x + dx, y + dy);
      else outline.arc(x, y, radius, 0, 7);
      outline.closePath();
      const getFill = (index) => `rgb(${colors[index].map((c) => (markedShare === 1 ? 1 : 0.8) * c)})`;
      context.fillStyle = getFill(step.classIndices[i]);
      context.fill(outline);
      // Samples of other classes are sectors of the dot.
      const others = samples.map((j) => step.classIndices[j]).filter((index) => index !== step.classIndices[i]).sort();
      for (const index of new Set(others)) {
        const angles = [others.indexOf(index), others.lastIndexOf(index) + 1].map((j) => j / samples.length);
        context.beginPath();
        context.arc(x, y, radius, ...angles.map((share) => 2 * Math.PI * share));
        context.lineTo(x, y);
        Object.assign(context, { fillStyle: getFill(index) }).fill();
      }
      Object.assign(context, { strokeStyle: "#fffb", lineWidth: 0.8 }).stroke(outline);
      Object.assign(context, { strokeStyle: "#000", lineWidth: 2 });
      if (markedShare === 1) context.stroke(outline);
      else if (markedShare) {
        context.beginPath();
        context.arc(x, y, radius, 0, 2 * Math.PI * markedShare);
        context.stroke();
      }
      context.lineWidth = 1.5;
      if (misdrawnShare) context.stroke(new Path2D(`M${x - 4} ${y - 4}l8 8m0 -8l-8 8`));
      if (radius > 7) drawText([String(step.counts[i])], x + radius + 10, y - radius, 14);
    }
  }

  function drawText(lines, x, y, size) {
    Object.assign(context, { font: `${size}px system-ui`, textAlign: "center", textBaseline: "middle" });
    Object.assign(context, { fillStyle: "#222", strokeStyle: "#fff", lineWidth: size / 4, lineJoin: "round" });
    for (const method of ["strokeText", "fillText"]) {
      lines.forEach((line, i) => context[method](line, x, y + size * (i - (lines.length - 1) / 2)));
    }
  }

  // Each label takes its first position that overlaps no earlier label, or is omitted.
  function drawZoneLabels(step) {
    const labels = step.zoneLabels.filter(([index]) => !focus.size || focus.has(index)), boxes = [];
    const size = labels.length > metadata.palette.length ? 9.5 * CANVAS_SIZE / (canvas.clientWidth || 480) : 20;
    context.font = `${size}px system-ui`;
    for (const [, name, positions] of labels) {
      const lines = name.split("\n"), dy = size * lines.length / 2 + 1;
      const dx = Math.max(...lines.map((line) => context.measureText(line).width)) / 2 + 2;
      const fit = (value, half) => half + clamp(value * CANVAS_SIZE - half, CANVAS_SIZE - 2 * half);
      const box = positions.map(([x, y]) => ({ x: fit(x, dx), y: fit(1 - y, dy), dx, dy })).find(({ x, y }) => {
        return boxes.every((other) => Math.abs(x - other.x) >= dx + other.dx || Math.abs(y - other.y) >= dy + other.dy);
      });
      if (!box) continue;
      boxes.push(box);
      drawText(lines, box.x, box.y, size);
    }
  }

  function updateSelection() {
    const step = metadata.steps[slider.value];
    if (selectedSample >= 0) {
      // Beside a boundary, show the pixel under the sample, which decides whether it is misdrawn.
      const zones = arrays.zones.subarray(slider.value * nPixels), pixel = getSamplePixel(selectedSample);
      if (zones[pixel] !== zones[row * columns + column]) moveToPixel(pixel);
    }
    const x = (column + 0.5) / columns * CANVAS_SIZE, y = (1 - (row + 0.5) / rows) * CANVAS_SIZE;
    const crosshair = new Path2D(`M${x - 16} ${y}h11m10 0h11M${x} ${y - 16}v11m0 10v11`);
    if (selectedSample >= 0) {
      const sampleX = step.points[selectedSample][0] * CANVAS_SIZE;
      const sampleY = (1 - step.points[selectedSample][1]) * CANVAS_SIZE;
      const radius = computeRadii(step)[selectedSample] + 7;
      crosshair.moveTo(sampleX + radius, sampleY);
      crosshair.arc(sampleX, sampleY, radius, 0, 7);
    }
    context.putImageData(background, 0, 0);
    for (const [strokeStyle, lineWidth] of [["#fff", 5], ["#000", 2]]) {
      Object.assign(context, { strokeStyle, lineWidth }).stroke(crosshair);
    }
    showPixel(step);
    showSample(step);
  }

  function showPixel(step) {
    const pixel = row * columns + column, offset = slider.value * nPixels + pixel;
    pixelPanel.replaceChildren();
    appendElement(pixelPanel, "strong", { textContent: `Pixel ${row}, ${column}` });
    const summary = appendElement(pixelPanel, "div", {}, hasValues ? "min-height:9em" : "");
    appendLine(summary, `prediction: ${metadata.classes[arrays.zones[offset]]}`);
    appendLine(summary, `${confidenceName}: ${(getImage("confidence")[pixel] / 254).toFixed(2)}`);
    if (step.isComparison) appendLine(summary, `other prediction: ${metadata.classes[arrays.others[offset]]}`);
    if (hasValues) showSyntheticSample(summary, offset);
    showNeighbors(step);
    const [left, right, bottom, top] = metadata.extent;
    const x = left + (column + 0.5) / columns * (right - left);
    const y = bottom + (row + 0.5) / rows * (top - bottom);
    appendLine(pixelPanel, `point: ${formatNumber(x, 5)}, ${formatNumber(y, 5)}`, NOTE_STYLE);
    for (const entry of metadata.layers.filter(({ name }) => name !== "confidence")) {
      const level = getImage(entry.name)[pixel];
      const value = formatNumber(entry.low + level / 254 * (entry.high - entry.low), 2);
      appendLine(pixelPanel, `${entry.title}: ${level === MISSING_BYTE ? "not found" : value}`, NOTE_STYLE);
    }
  }

  function showSyntheticSample(summary, offset) {
    const count = arrays.outside[offset], subject = count > 1 ? `${count} values are` : "1 value is";
    if (count) appendLine(summary, `${subject} outside the data's range`, WARNING_STYLE);
    const values = decodePixel(offset);
    const texts = values.map((value, i) => {
      const exact = getExactValue(offset, i);
      if (exact !== Infinity) return formatValue(exact, i);
      const precision = 10 ** Math.floor(Math.log10(arrays.error[offset] * metadata.span[i]));
      return formatNumber(Math.round(value / precision) * precision, 12);
    });
    showValues(pixelPanel, values, texts, count);
    const errorPercent = formatNumber(150 * arrays.error[offset], 2);  // Rounding for display can add 50% to the error.
    appendLine(pixelPanel, `A synthetic sample, shown to within ${errorPercent}% of each range.`, NOTE_STYLE);
  }

  // Neighbors are stored by step, rank and node of a grid that may be coarser than the pixels.
  function showNeighbors(step) {
    const [nRows, nColumns] = arrays.search, count = arrays.neighbors.length / nSteps / nRows / nColumns;
    const node = Math.floor((row + 0.5) / rows * nRows) * nColumns + Math.floor((column + 0.5) / columns * nColumns);
    if (count) appendLine(pixelPanel, "Nearest real samples", `${NOTE_STYLE};margin-top:.5em`);
    const hasImages = isImage || metadata.hasThumbnails, layout = `grid-template-columns:1fr${hasImages ? " 1fr" : ""}`;
    const list = appendElement(pixelPanel, "div", { className: "neighbors" }, `display:grid;gap:4px;margin-bottom:.5em;${layout}`);
    for (let k = 0; k < count; k++) {
      const sample = arrays.neighbors[(slider.value * count + k) * nRows * nColumns + node];
      const style = "font:inherit;color:inherit;text-align:left;padding:3px;border:0;background:#8882;cursor:pointer";
      const button = appendButton(list, "", () => { selectSample(sample); panels.focus({ preventScroll: true }); }, style);
      if (metadata.previews) showPreview(button, sample, 90);
      else if (isImage) showImage(button, getSampleValues(sample));
      appendLine(button, `${metadata.index[sample]} · ${metadata.classes[step.classIndices[sample]]}`, NOTE_STYLE);
    }
  }

  function showPreview(parent, sample, maxLength = Infinity) {
    const preview = metadata.previews[sample], alt = `Sample ${metadata.index[sample]}`;
    if (metadata.hasThumbnails) {
      return appendElement(parent, "img", { src: `data:image/webp;base64,${preview}`, alt }, IMAGE_STYLE);
    }
    const textContent = preview.length > maxLength ? `${preview.slice(0, maxLength)}…` : preview;
    appendElement(parent, "div", { textContent, className: "preview", dir: "auto" }, "white-space:pre-wrap");
  }

  function getSampleValues(sample) {
    return Array.from(arrays.values.subarray(sample * nFeatures, (sample + 1) * nFeatures));
  }

  function showSample(step) {
    samplePanel.replaceChildren();
    if (selectedSample < 0) return appendLine(samplePanel, "Point at a dot to see its sample.", NOTE_STYLE);
    appendElement(samplePanel, "strong", { textContent: `Sample ${metadata.index[selectedSample]}` });
    if (step.counts[selectedSample] > 1) showCoincidentSamples(step);
    if (!hasValues && metadata.previews) showPreview(appendLine(samplePanel, "", "margin:.4em 0;font-size:14px"), selectedSample);
    const summary = appendElement(samplePanel, "div", {}, "min-height:9em");
    for (const [name, texts] of Object.entries(step.predictions)) {
      const title = { confidence: confidenceName, rival: "runner-up" }[name] ?? name;
      if (texts[selectedSample]) appendLine(summary, `${title}: ${texts[selectedSample]}`);
    }
    for (const [name, mask] of Object.entries(step.marks)) {
      if (mask[selectedSample]) appendLine(summary, name, WARNING_STYLE);
    }
    if (!hasValues) return;
    if (metadata.previews) return showPreview(samplePanel, selectedSample);
    const values = getSampleValues(selectedSample);
    showValues(samplePanel, values, values.map(formatValue), 0);
  }

  function showCoincidentSamples(step) {
    const samples = listCoincidentSamples(selectedSample), count = step.counts[selectedSample];
    const parts = [`This dot holds ${count} samples`];
    for (const [name, counts] of Object.entries(step.markCounts)) {
      if (counts[selectedSample]) parts.push(`${counts[selectedSample]} marked “${name}”`);
    }
    if (samples.length < count) parts.push(`${samples.length} shown`);
    appendLine(samplePanel, parts.join(", "), NOTE_STYLE);
    const button = appendButton(samplePanel, `Next at this dot (${samples.indexOf(selectedSample) + 1}/${samples.length})`, () => {
      selectCoincidentSample();
      samplePanel.querySelector("button").focus({ preventScroll: true });  // The panel was rebuilt.
    });
    button.disabled = samples.length < 2;
  }

  // Categories, discrete values, missing values and outliers are stored exactly. Infinity marks any other value.
  function getExactValue(offset, feature) {
    const position = metadata.discrete.indexOf(feature);
    return position < 0 ? Infinity : arrays.exact[position * nSteps * nPixels + offset];
  }

  // The other values are interpolated from coefficients on a lattice, and multiplied by a basis.
  function decodePixel(offset) {
    const [nRows, nColumns] = arrays.lattice, scaled = new Float64Array(nFeatures);
    const y = row * (nRows - 1) / (rows - 1), x = column * (nColumns - 1) / (columns - 1);
    const below = Math.min(Math.floor(y), nRows - 2), left = Math.min(Math.floor(x), nColumns - 2);
    const interpolateRow = (i) => arrays.coefficients[i] + (x - left) * (arrays.coefficients[i + 1] - arrays.coefficients[i]);
    for (let k = 0; k < rank; k++) {
      const corner = (slider.value * rank + k) * nLatticeNodes + below * nColumns + left;
      const lower = interpolateRow(corner), upper = interpolateRow(corner + nColumns);
      const coefficient = lower + (y - below) * (upper - lower);
      for (let i = 0; i < nFeatures; i++) scaled[i] += coefficient * arrays.basis[k * nFeatures + i];
    }
    return Array.from(scaled, (value, i) => {
      const exact = getExactValue(offset, i);
      return exact === Infinity ? metadata.mean[i] + value * metadata.span[i] : exact;
    });
  }

  function formatValue(value, feature) {
    if (isNaN(value)) return "missing";
    return metadata.levels[feature]?.[value] ?? (Number.isInteger(value) ? value : formatNumber(value, 7));
  }

  // Return the share of fitted samples with a discrete value, or with a continuous one as far from the mean.
  function estimateFrequency(value, feature) {
    const entry = metadata.frequencies[feature]?.find(([known]) => known === (isNaN(value) ? null : value));
    if (entry) return entry[1];
    if (isNaN(value) || metadata.levels[feature]) return 0;
    const z = Math.abs(value - metadata.mean[feature]) / metadata.std[feature] || 0;
    return Math.exp(-0.717 * z - 0.416 * z * z);  // Lin's approximation of both normal tails.
  }

  function showValues(panel, values, texts, nOutside) {
    if (isImage) return showImage(panel, values);
    const getExcess = (i) => Math.max(metadata.low[i] - values[i], values[i] - metadata.high[i]);
    const numeric = [...values.keys()].filter((i) => !metadata.levels[i] && !isNaN(values[i]));
    numeric.sort((a, b) => getExcess(b) / metadata.span[b] - getExcess(a) / metadata.span[a]);
    const outside = new Set(numeric.slice(0, nOutside));
    let listed = [...values.keys()];
    if (nFeatures > MAX_LISTED_FEATURES) {
      const priorities = values.map((value, i) => 2 * outside.has(i) - estimateFrequency(value, i));
      const getPriority = (i) => priorities[i];
      listed = listed.sort((a, b) => getPriority(b) - getPriority(a)).slice(0, MAX_LISTED_FEATURES);
      appendLine(panel, `The ${MAX_LISTED_FEATURES} least usual of ${nFeatures} values`, NOTE_STYLE);
    }
    for (const i of listed.sort((a, b) => a - b)) {
      const range = ` (data: ${formatNumber(metadata.low[i])} to ${formatNumber(metadata.high[i])})`;
      const [note, style] = outside.has(i) ? [range, WARNING_STYLE] : ["", ""];
      appendLine(panel, `${metadata.features[i]}: ${texts[i]}${note}`, style);
    }
  }

  function showImage(panel, values) {
    const first = metadata.image.length === 3 && metadata.image[0] < metadata.image[2];  // channels first
    const [nRows, nColumns] = metadata.image.slice(+first), channels = nFeatures / nRows / nColumns;
    const thumbnail = appendElement(
      panel, "canvas", { width: nColumns, height: nRows, role: "img", ariaLabel: "The sample" },
      IMAGE_STYLE,
    );
    const imageData = new ImageData(nColumns, nRows), low = metadata.low[0];
    for (let i = 0; i < nColumns * nRows; i++) for (let c = 0; c < 4; c++) {
      const channel = Math.min(c, channels - 1);
      const value = values[first ? channel * nColumns * nRows + i : i * channels + channel];
      imageData.data[4 * i + c] = c === 3 ? 255 : 255 * (value - low) / (metadata.high[0] - low);
    }
    thumbnail.getContext("2d").putImageData(imageData, 0, 0);
  }

  function getSamplePixel(sample) {
    return arrays.pixels[slider.value * nDisplayed + sample];
  }

  function moveToPixel(pixel) {
    [row, column] = [Math.floor(pixel / columns), pixel % columns];
  }

  function selectSample(sample) {
    if (sample === undefined) return;
    selectedSample = sample;
    moveToPixel(getSamplePixel(sample));
    updateSelection();
  }

  // Return the sample that is `move` positions from the selected one in `samples`, cyclically.
  function getAdjacentSample(samples, move) {
    return samples.at((Math.max(samples.indexOf(selectedSample), Math.min(0, -move)) + move) % samples.length);
  }

  function selectAdjacentSample(move) {
    if (!samplesCheckbox.checked) samplesCheckbox.click();
    selectSample(getAdjacentSample(listVisibleSamples(), move));
  }

  function selectCoincidentSample() {
    selectSample(getAdjacentSample(listCoincidentSamples(selectedSample), 1));
  }

  // An exact match of the index has priority over texts. Repeating a search selects the next match.
  function findSample(event) {
    event.preventDefault();
    const typed = searchBox.value.trim(), samples = [...metadata.index.keys()];
    const isMatch = (name) => name === typed || name === typed.replace(/(?<=\d),(?=\d{3}\b)/g, "");
    const omitted = metadata.omittedIndex.findIndex(isMatch);
    let matches = samples.filter((i) => isMatch(metadata.index[i]));
    if (!matches.length && omitted < 0 && hasTexts && typed) {
      matches = samples.filter((i) => metadata.previews[i].toLowerCase().includes(typed.toLowerCase()));
    }
    if (matches.length) {
      selectSample(getAdjacentSample(matches, 1));
      searchStatus.textContent = `${matches.indexOf(selectedSample) + 1} of ${matches.length}`;
      return;
    }
    selectedSample = -1;
    if (omitted >= 0) moveToPixel(arrays.omitted[omitted]);
    updateSelection();
    searchStatus.textContent = omitted < 0 ? "No sample on this page matches."
      : "This sample is not among those shown. The cursor is on its nearest pixel.";
  }

  // A click pins the selection until the pointer leaves the map, so that the panels can be reached.
  let isPinned = false;
  canvas.onpointerleave = () => { isPinned = false; };
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const isTouch = event.pointerType === "touch", isPress = event.type === "pointerdown";
    if (isPinned && !isPress) return;
    const isRepeated = isPress && (isTouch || isPinned);
    isPinned ||= isPress && !isTouch;
    const box = canvas.getBoundingClientRect(), step = metadata.steps[slider.value], radii = computeRadii(step);
    const x = (event.clientX - box.left) / box.width, y = (box.bottom - event.clientY) / box.height;
    let nearest = -1, minDistance = Infinity;
    for (const i of listVisibleSamples()) {
      const distance = Math.hypot(step.points[i][0] - x, step.points[i][1] - y);
      const hitRadius = Math.max((isTouch ? 16 : 8) / box.width, radii[i] / CANVAS_SIZE);
      if (distance < minDistance && distance <= hitRadius) [nearest, minDistance] = [i, distance];
    }
    if (nearest < 0 || step.dots[nearest] !== step.dots[selectedSample]) selectedSample = nearest;
    else if (isRepeated) selectedSample = getAdjacentSample(listCoincidentSamples(nearest), 1);
    [row, column] = [clamp(Math.floor(y * rows), rows - 1), clamp(Math.floor(x * columns), columns - 1)];
    updateSelection();
  };
  canvas.onkeydown = (event) => {
    if (event.key === "Enter" && selectedSample >= 0) return selectCoincidentSample();
    const moves = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
    if (!(event.key in moves)) return;
    event.preventDefault();
    const [dx, dy] = moves[event.key].map((move) => move * (event.shiftKey ? 10 : 1));
    [row, column] = [clamp(row + dy, rows - 1), clamp(column + dx, columns - 1)];
    selectedSample = listVisibleSamples().find((i) => getSamplePixel(i) === row * columns + column) ?? -1;
    updateSelection();
  };
  drawMap();
});

// One 3-D scene with menus: a browser keeps only 16 WebGL contexts, too few for one per figure.

// Split the surface's grid into triangles, each with the class index of one pixel. A plotly "surface"
// trace would interpolate the indices, and so paint intermediate classes along each boundary.
function triangulateSurface({ surface, classIndices }) {
  const height = classIndices.length, width = classIndices[0].length;
  const mesh = { points: surface.map((axis) => axis.flat()), i: [], j: [], k: [], classIndices: [] };
  for (let row = 0; row < height - 1; row++) for (let column = 0; column < width - 1; column++) {
    const corner = row * width + column, opposite = corner + width + 1;
    mesh.i.push(corner, opposite);
    mesh.j.push(corner + 1, opposite - 1);
    mesh.k.push(corner + width, opposite - width);
    mesh.classIndices.push(classIndices[row][column], classIndices[row + 1][column + 1]);
  }
  return mesh;
}

defineElement("planewise-scene", async (root, data) => {
  // Shadowing `define` keeps plotly from registering with a notebook's module loader.
  if (!window.Plotly) new Function("define", await (await decompressBase64(root.dataset.plotly)).text())();
  const problemMenu = appendMenu(root, "Classifier", data.problems.map(({ title }) => title), drawScene);
  const methodMenu = appendMenu(root, "Map", data.methods, drawScene);
  const checkboxes = ["map", "true boundary", "true zones", "samples"].map((name) => {
    const label = appendElement(root, "label", {}, "margin-right:1em;display:inline-block");
    const checkbox = appendElement(label, "input", { type: "checkbox", checked: true, onchange: drawScene });
    label.append(` ${name}`);
    return checkbox;
  });
  appendElement(root, "button", { type: "button", textContent: "Reset the view", onclick: () => setCamera(getDefaultCamera()) });
  const ariaLabel = "A map's surface and the true decision boundary, in 3-D. The arrow keys rotate it, and plus and minus zoom.";
  const plot = appendElement(root, "div", { role: "application", ariaLabel, tabIndex: 0, onkeydown: moveCamera }, "height:min(540px,100vw)");
  const legend = appendElement(root, "div");
  // plotly cancels wheel events even with scrollZoom off, which would keep the page from scrolling.
  plot.addEventListener("wheel", (event) => event.stopPropagation(), { capture: true, passive: true });

  // plotly fixes the vertical field of view, so a narrow plot needs a more distant camera to fit the axis titles.
  function getDefaultCamera() {
    const distance = Math.max(1, 1.3 * plot.clientHeight / plot.clientWidth || 1);
    const eye = { x: 1.75 * distance, y: -1.1 * distance, z: 0.7 * distance };
    return { eye, center: { x: 0, y: 0, z: -0.15 }, up: { x: 0, y: 0, z: 1 } };
  }
  // A rotation by touch does not update the layout, so read the camera from the WebGL scene.
  const getCamera = () => plot._fullLayout?.scene?._scene?.getCamera() ?? getDefaultCamera();
  const setCamera = (camera) => Plotly.relayout(plot, { "scene.camera": camera });

  function moveCamera(event) {
    const steps = { ArrowLeft: [0.2, 0, 1], ArrowRight: [-0.2, 0, 1], ArrowUp: [0, -0.2, 1], ArrowDown: [0, 0.2, 1], "+": [0, 0, 0.85], "-": [0, 0, 1 / 0.85] };
    if (!steps[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const [azimuthStep, elevationStep, zoom] = steps[event.key], camera = getCamera(), { x, y, z } = camera.eye;
    const azimuth = Math.atan2(y, x) + azimuthStep, distance = zoom * Math.hypot(x, y, z);
    const elevation = Math.max(-1.5, Math.min(1.5, Math.atan2(z, Math.hypot(x, y)) + elevationStep));
    const radius = distance * Math.cos(elevation);
    setCamera({ ...camera, eye: { x: radius * Math.cos(azimuth), y: radius * Math.sin(azimuth), z: distance * Math.sin(elevation) } });
  }

  function drawScene() {
    const problem = data.problems[problemMenu.selectedIndex], classColors = data.colors.slice(0, problem.classes.length);
    const toColors = (classIndices) => classIndices.map((index) => `rgb(${classColors[index]})`);
    const toCoordinates = ([x, y, z]) => ({ x, y, z, hoverinfo: "skip" });
    const buildScatter = (points, classIndices, marker) => (
      { type: "scatter3d", mode: "markers", ...toCoordinates(points), marker: { color: toColors(classIndices), ...marker } }
    );
    const { points, classIndices, ...triangles } = triangulateSurface(problem.surfaces[methodMenu.selectedIndex]);
    const [i, j, k] = problem.triangles;
    const traces = [
      { type: "mesh3d", ...toCoordinates(points), ...triangles, facecolor: toColors(classIndices), lighting: { facenormalsepsilon: 0 } },
      { type: "mesh3d", ...toCoordinates(problem.vertices), i, j, k, color: `rgb(${data.boundaryColor})`, opacity: 0.45 },
      buildScatter(problem.voxels, problem.voxelClassIndices, { size: 3, opacity: 0.3, symbol: "square" }),
      buildScatter(problem.samples, problem.sampleClassIndices, { size: 3.5, line: { color: "#000", width: 1 } }),
    ].map((trace, index) => ({ ...trace, visible: checkboxes[index].checked }));
    const axes = Object.fromEntries(["xaxis", "yaxis", "zaxis"].map((axis, index) => [axis, {
      title: { text: problem.features[index], font: { size: 12 } },
      range: [-0.05, 1.05], tickvals: [0, 1], ticktext: ["min", "max"], tickfont: { size: 10 }, showspikes: false,
    }]));
    const layout = { scene: { ...axes, aspectmode: "cube", camera: getCamera() }, margin: { l: 0, r: 0, t: 0, b: 0 }, showlegend: false };
    legend.replaceChildren();
    appendLegend(legend, [...problem.classes, "true boundary"], [...classColors, data.boundaryColor]);
    return Plotly.react(plot, traces, layout, { displayModeBar: false, scrollZoom: false, responsive: true });
  }
  await drawScene();
});

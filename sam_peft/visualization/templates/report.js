"use strict";
const byId = (id) => document.getElementById(id);
const read = (id) => JSON.parse(byId(id).textContent);
const settings = read("settings");
const stage = byId("stage");
const body = document.querySelector("#list tbody");
const rows = [...body.rows];
const toggles = [...document.querySelectorAll("#layers input[value]")];
const hint = byId("detail").textContent;
let current, whole, view;

function look(box) {
  const x = Math.min(Math.max(box.x, -box.width / 2), whole.width - box.width / 2);
  const y = Math.min(Math.max(box.y, -box.height / 2), whole.height - box.height / 2);
  view = { ...box, x, y };
  stage.setAttribute("viewBox", [x, y, box.width, box.height].join(" "));
}

function zoom(factor, about = { x: view.x + view.width / 2, y: view.y + view.height / 2 }) {
  const keep = Math.max(1 / factor, 24 / Math.max(view.width, view.height));
  if (view.width * keep >= whole.width) return look(whole);
  look({
    x: about.x - (about.x - view.x) * keep,
    y: about.y - (about.y - view.y) * keep,
    width: view.width * keep,
    height: view.height * keep,
  });
}

function describe(layer, id, label, score, area) {
  const size = (area * settings.pixelSize ** 2).toLocaleString("en", { maximumSignificantDigits: 4 });
  const found = !settings.regions && ["found", "correct", "false"].includes(layer);
  const name = layer === "ignore" ? "ignored" : settings.classes[label];
  return `${name}${found ? ` ${id}, score ${score}` : ""}, ${size} ${settings.unit}²`;
}

function drawLayer(layer, shapes) {
  const group = document.createElementNS(stage.namespaceURI, "g");
  group.classList.add(layer);
  // Small shapes lie on top, so that one inside another can be pointed at.
  for (const [id, label, score, area, ...rims] of shapes.sort((a, b) => b[3] - a[3])) {
    const path = document.createElementNS(stage.namespaceURI, "path");
    const steps = rims.map(([x, y, ...rest]) => `M${x} ${y}l${rest.join(" ") || "0 0"}z`);
    path.setAttribute("d", steps.join(""));
    path.style.setProperty("--class", settings.colours[label]);
    path.onpointerenter = () => (byId("detail").textContent = describe(layer, id, label, score, area));
    path.onpointerleave = () => (byId("detail").textContent = hint);
    group.append(path);
  }
  return group;
}

function applyToggles() {
  for (const toggle of toggles) {
    const group = stage.querySelector(`g.${toggle.value}`);
    if (group) group.style.display = toggle.checked ? "" : "none";
  }
  stage.classList.toggle("by-class", Boolean(byId("by-class")?.checked));
}

function show(row) {
  if (!row) return;
  current?.classList.remove("current");
  (current = row).classList.add("current");
  const { shape: [height, width], photo, layers, overlay } = read(`view-${row.dataset.index}`);
  byId("name").textContent = row.cells[0].textContent;
  byId("overlay").hidden = !overlay;
  if (overlay) byId("overlay").href = overlay;
  for (const [key, value] of Object.entries({ width, height, href: `data:image/jpeg;base64,${photo}` })) {
    byId("photo").setAttribute(key, value);
  }
  byId("shapes").replaceChildren(...Object.entries(layers).map((entry) => drawLayer(...entry)));
  applyToggles();
  look((whole = { x: 0, y: 0, width, height }));
  const list = body.closest(".scroll");
  const lowest = row.offsetTop + row.offsetHeight - list.clientHeight;
  list.scrollTop = Math.min(Math.max(list.scrollTop, lowest), row.offsetTop - body.offsetTop);
}

function step(by) {
  const listed = [...body.rows].filter((row) => !row.hidden);
  show(listed[listed.indexOf(current) + by]);
}

function sortBy(header) {
  const column = header.cellIndex;
  const was = header.getAttribute("aria-sort");
  const rising = was ? was === "descending" : column === 0;
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", rising ? "ascending" : "descending");
  const names = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) =>
    column ? a.dataset.value - b.dataset.value : names.compare(a.textContent, b.textContent);
  body.append(...[...rows].sort((a, b) => (rising ? 1 : -1) * compare(a.cells[column], b.cells[column])));
}

for (const header of document.querySelectorAll("#list th")) header.onclick = () => sortBy(header);
body.onclick = (event) => show(event.target.closest("tr"));
byId("search").oninput = (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
};
byId("layers").onchange = applyToggles;
byId("previous").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("in").onclick = () => zoom(1.6);
byId("out").onclick = () => zoom(1 / 1.6);
byId("fit").onclick = () => look(whole);
byId("charts").onclick = (event) => {
  const point = event.target.closest("a");
  if (!point) return;
  event.preventDefault();
  show(rows[point.href.baseVal.split("-").pop()]);
  byId("browser").scrollIntoView({ behavior: "smooth", block: "center" });
};

const pointAt = (event) =>
  new DOMPoint(event.clientX, event.clientY).matrixTransform(stage.getScreenCTM().inverse());
stage.addEventListener("wheel", (event) => {
  // With the whole photo in view, scrolling down moves the page.
  if (event.deltaY > 0 && view.width >= whole.width) return;
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / (event.deltaMode ? 12 : 400)), pointAt(event));
}, { passive: false });
stage.ondblclick = (event) => zoom(2, pointAt(event));
stage.onpointerdown = (down) => {
  const held = pointAt(down);
  window.onpointermove = (event) => {
    const now = pointAt(event);
    look({ ...view, x: view.x + held.x - now.x, y: view.y + held.y - now.y });
  };
};
window.onpointerup = window.onpointercancel = () => (window.onpointermove = null);
document.onkeydown = (event) => {
  if (event.target === byId("search") || event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key === "ArrowLeft") step(-1);
  if (event.key === "ArrowRight") step(1);
  if (event.key.toLowerCase() === "h") stage.classList.add("bare");
};
document.onkeyup = () => stage.classList.remove("bare");

stage.classList.toggle("regions", settings.regions);
show(rows[0]);

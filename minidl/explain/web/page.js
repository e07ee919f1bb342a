// The page itself: the heat map, the classes, the flow of layers, and the value being inspected.

const page = await unpack(JSON.parse(byId("data").textContent));
const picture = () => Object.assign(make("img"), { src: page.picture, alt: "The model's input" });
let current = null; // the value being inspected: { stage, slot, row, column, rank }

function showHeat(index) {
  const { name, heat } = page.classes[index];
  const canvas = paint(...heat.shape, (i) => colour(heat[i] / 127));
  canvas.className = "smooth";
  fillFrame(byId("heat"), page.size, picture(), canvas);
  blend();
  const meaning = largest(heat) ? "Bright parts matter most to" : "Nothing here speaks for";
  byId("heat-note").replaceChildren(`${meaning} `, make("b", name), `. ${page.heatMethod}.`);
  press(byId("classes").children, byId("classes").children[index]);
}

function blend() {
  const [image, heat] = byId("heat").children, strength = byId("blend").value / 100;
  image.style.filter = `brightness(${1 - 0.45 * strength}) contrast(${1 + strength})`;
  heat.style.opacity = strength;
}

function classButton({ name, probability = 0, value }, index) {
  const chance = value === undefined ? `${(100 * probability).toFixed(1)}%` : precise(value); // a regression has values
  const button = make("button", make("span.name", name), make("span.chance", chance), make("span.bar"));
  button.style.setProperty("--share", percent(probability));
  return Object.assign(button, { title: name, onclick: () => showHeat(index) });
}

function featureMap(stage, slot) {
  const [, height, width] = stage.maps.shape, start = slot * height * width;
  return paint(height, width, (i) => colour(stage.maps[start + i] / 127));
}

function tile(stage, channel, slot) {
  if (!stage.maps) {
    const unit = Object.assign(make("span.unit"), { title: `unit ${channel}: ${precise(stage.values[slot])}` });
    unit.style.background = `rgb(${colour(stage.values[slot] / largest(stage.values))})`;
    return unit;
  }
  const map = featureMap(stage, slot), [row, column] = stage.peaks[slot];
  map.classList.toggle("smooth", map.width > 46);
  return Object.assign(make("button.tile", map), {
    title: `${stage.name}, channel ${channel}`,
    onclick() {
      inspect({ stage, slot, row, column });
      byId("closeup").scrollIntoView({ block: "nearest" });
    },
  });
}

function column(stage) {
  stage.tiles = stage.channels.map((channel, slot) => tile(stage, channel, slot));
  const after = stage.ops.slice(1).map((op) => (op === "batch norm" ? "BN" : op)).join(", ");
  stage.element = make("div.stage", make("b", stage.ops[0]), make("span", after || "\u00a0"),
    make("span", stage.shape.join("×")), make("div.tiles", ...stage.tiles));
  return Object.assign(stage.element, { title: stage.name });
}

// Join each tile to those it is computed from. A branch that skips columns passes beneath them.
function drawWires() {
  const origin = byId("flow").getBoundingClientRect(), paths = [];
  const place = (element) => {
    const { left, right, top, height } = element.getBoundingClientRect();
    return { left: left - origin.left, right: right - origin.left, y: top + height / 2 - origin.top };
  };
  const wire = (d, kind) => {
    const path = document.createElementNS(byId("wires").namespaceURI, "path");
    path.setAttribute("d", d);
    path.setAttribute("class", kind);
    paths.push(path);
  };
  const few = (tiles) => tiles.map(place).map((spot, slot) => ({ ...spot, slot }))
    .filter((_, slot) => slot % Math.ceil(tiles.length / 12) === 0);
  page.stages.forEach((stage, index) => stage.sources.forEach((number) => {
    const source = page.stages[number];
    if (number < index - 1) {
      const from = place(source.tiles[0]).right - 10, to = place(stage.tiles[0]).left + 10, y = origin.height;
      return wire(`M${from} ${y - 19}q0 14 14 14H${to - 14}q14 0 14 -14`, "skip");
    }
    const starts = few(source.tiles);
    for (const b of few(stage.tiles)) for (const a of starts) {
      if (stage.channelwise && source.channels[a.slot] !== stage.channels[b.slot]) continue;
      const middle = (a.right + b.left) / 2, lit = stage === current?.stage && b.slot === current.slot;
      wire(`M${a.right} ${a.y}C${middle} ${a.y} ${middle} ${b.y} ${b.left} ${b.y}`, lit ? "lit" : "");
    }
  }));
  byId("wires").replaceChildren(...paths);
}

function inspect(at) {
  const { stage, slot } = at, [top, left, height, width] = stage.region;
  const moved = stage !== current?.stage || slot !== current.slot;
  current = { ...at, row: clamp(at.row, top, top + height - 1), column: clamp(at.column, left, left + width - 1) };
  if (moved) {
    press(document.querySelectorAll(".tile"), stage.tiles[slot]);
    for (const other of page.stages) other.element.classList.toggle("chosen", other === stage);
    drawWires();
  }
  const facts = `${stage.ops.join(" → ")} · ${stage.shape.join("×")} · ${Math.round(100 * stage.zeros)}% zeros`;
  byId("heading").replaceChildren(`Inside layer ${stage.name}, channel ${stage.channels[slot]}`, make("small", facts));
  showMap(current);
  showField(current);
  byId("working").replaceChildren(...working(stage, current));
  byId("inspector").hidden = false;
}

function showMap({ stage, slot, row, column }) {
  const [rows, columns] = stage.shape, [, , height, width] = stage.region;
  const marker = columns > 32 ? make("div.ring") : outline("div.box", [row, column, 1, 1], stage.shape);
  if (columns > 32) Object.assign(marker.style, { top: percent((row + 0.5) / rows), left: percent((column + 0.5) / columns) });
  const kept = height * width < rows * columns ? [outline("div.box.kept", stage.region, stage.shape)] : [];
  fillFrame(byId("map"), stage.shape, featureMap(stage, slot), ...kept, marker);
  const limit = `It is large, so only its most active ${height}×${width} positions can be clicked.`;
  byId("map-note").replaceChildren(make("b", `Row ${row}, column ${column}`), " of the feature map. ",
    kept.length ? limit : "Click any value, or use the arrow keys.");
}

function showField({ stage, row, column }) {
  const [top, bottom] = stage.rows[row], [left, right] = stage.columns[column];
  const box = [top, left, bottom - top, right - left], whole = box[2] * box[3] === page.size[0] * page.size[1];
  fillFrame(byId("field"), page.size, picture(), outline(whole ? "div.box.whole" : "div.box.spot", box, page.size));
  byId("field-note").replaceChildren(make("b", "Its receptive field: "), box[2] * box[3] === 0
    ? "none, since it sees only padding."
    : `the ${box[2]}×${box[3]} pixels that can change it, from row\u00a0${top}, column\u00a0${left}.`);
}

byId("map").onclick = (event) => {
  const { top, left, height, width } = byId("map").getBoundingClientRect(), { stage, slot } = current;
  const row = Math.floor(((event.clientY - top) / height) * stage.shape[0]);
  inspect({ stage, slot, row, column: Math.floor(((event.clientX - left) / width) * stage.shape[1]) });
};
byId("map").onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  inspect({ ...current, row: current.row + move[0], column: current.column + move[1], rank: 0 });
};
byId("blend").oninput = blend;

document.title = `${page.title} · minidl`;
byId("title").textContent = page.title;
byId("subtitle").textContent = page.subtitle;
byId("classes").append(...page.classes.map(classButton));
byId("classes-note").textContent = "Pick a class for its heat map."
  + (page.classCount > page.classes.length ? ` These are the ${page.classes.length} likeliest of ${counted(page.classCount)}.` : "");
byId("flow").append(...page.stages.map(column));
const partial = page.stages.some((stage) => stage.channels.length < stage.shape.at(-1));
const overflows = byId("flow").offsetWidth > byId("scroller").offsetWidth;
byId("layers-note").textContent = `${partial ? "Its most active channels. " : ""}Click a map${overflows ? ", or scroll for more layers →" : "."}`;
byId("key").prepend(paint(1, 101, (i) => colour(i / 50 - 1)));
showHeat(0);
const opening = page.stages.find((stage) => stage.weights) ?? page.stages.find((stage) => stage.maps);
inspect({ stage: opening, slot: 0, row: opening.peaks[0][0], column: opening.peaks[0][1] });
new ResizeObserver(drawWires).observe(byId("flow"));

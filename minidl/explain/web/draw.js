// Elements, numbers and colours. The page's scripts are joined into one, this one first.

const byId = (id) => document.getElementById(id);
const range = (count) => Array.from({ length: count }, (_, i) => i);
const total = (values) => values.reduce((sum, value) => sum + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const counted = (number) => number.toLocaleString("en");
const percent = (share) => `${100 * share}%`;

// Strings become text nodes, so no name is ever read as markup.
function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children);
  return element;
}

function press(buttons, chosen) {
  for (const button of buttons) button.setAttribute("aria-pressed", button === chosen);
}

// Replace each packed array, wherever it lies, by a typed one with a `shape` and a `get`.
async function unpack(value) {
  if (value?.packed === undefined) {
    const parts = Object.entries(value).filter(([, part]) => part && typeof part === "object");
    await Promise.all(parts.map(async ([key, part]) => { value[key] = await unpack(part); }));
    return value;
  }
  const text = atob(value.packed), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const Type = { int8: Int8Array, int32: Int32Array, float32: Float32Array }[value.type];
  const array = new Type(await new Response(stream).arrayBuffer());
  array.shape = value.shape;
  array.get = (...index) => array[index.reduce((at, i, axis) => at * value.shape[axis] + i, 0)];
  return array;
}

// Four significant digits, for a result.
function precise(value) {
  const size = Math.abs(value);
  if (size === 0) return "0";
  return size < 1e-3 || size >= 1e4 ? value.toExponential(2) : value.toPrecision(4);
}

// At most five characters, for a cell.
function brief(value) {
  const size = Math.abs(value);
  if (size === 0) return "0";
  if (size < 5e-4 || size >= 1e4) return value.toExponential(0);
  return value.toFixed(size < 0.9995 ? 3 : size < 10 ? 2 : size < 100 ? 1 : 0).replace(/^(-?)0\./, "$1.");
}

const WARM = [[16, 14, 32], [74, 24, 104], [176, 50, 102], [245, 125, 52], [253, 235, 160]];
const COOL = [[16, 14, 32], [22, 48, 104], [28, 96, 170], [62, 156, 220], [176, 226, 250]];

// From -1 (pale blue) through 0 (dark) to 1 (pale yellow).
function colour(share) {
  const stops = share < 0 ? COOL : WARM, place = Math.min(Math.abs(share) || 0, 1) * 4;
  const low = Math.min(Math.floor(place), 3);
  return stops[low].map((start, i) => Math.round(start + (stops[low + 1][i] - start) * (place - low)));
}

// A canvas of one pixel for each value. `shade` gives a pixel's red, green, blue and maybe alpha.
function paint(height, width, shade) {
  const canvas = Object.assign(make("canvas"), { width, height });
  const pixels = new ImageData(width, height);
  pixels.data.fill(255);
  for (let i = 0; i < height * width; i++) pixels.data.set(shade(i), 4 * i);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function paintValues(height, width, values) {
  const scale = largest(values);
  return paint(height, width, (i) => colour(values[i] / scale));
}

// An outline of [top, left, height, width] within a picture of `size`.
function outline(kind, [top, left, height, width], [rows, columns]) {
  const box = make(kind);
  const sides = [top / rows, 1 - (left + width) / columns, 1 - (top + height) / rows, left / columns];
  box.style.inset = sides.map(percent).join(" ");
  return box;
}

function fillFrame(frame, [height, width], ...layers) {
  frame.style.aspectRatio = `${width} / ${height}`;
  frame.classList.toggle("coarse", width < 100);
  frame.replaceChildren(...layers);
}

// The arithmetic behind one value. `at` holds its row and column, and `slot`, the place of its
// channel among those on the page.

// The engine's result of each of a stage's ops.
function results(stage, at) {
  const [top, left] = stage.region;
  return stage.ops.map((_, op) => stage.values.get(op, at.row - top, at.column - left, at.slot));
}

// One channel of the input under the window, row by row, with null for padding.
function patch(stage, at, channel) {
  const { size, stride, dilation, before } = stage.window, [height, width] = stage.input.shape;
  return range(size[0] * size[1]).map((tap) => {
    const y = at.row * stride[0] - before[0] + Math.floor(tap / size[1]) * dilation[0] - stage.origin[0];
    const x = at.column * stride[1] - before[1] + (tap % size[1]) * dilation[1] - stage.origin[1];
    return y >= 0 && y < height && x >= 0 && x < width ? stage.input.get(y, x, channel) : null;
  });
}

function grid(id, caption, values, [height, width], { winner, roomy } = {}) {
  const cells = make("div.grid"), scale = largest(values);
  cells.id = id;
  if (Math.max(height, width) > 7) {
    cells.append(paintValues(height, width, values));
    return make("figure", cells, make("figcaption", caption));
  }
  if (width > 3 || roomy) cells.classList.add(width > 3 ? "tight" : "roomy");
  cells.style.gridTemplateColumns = `repeat(${width}, auto)`;
  for (const [tap, value] of values.entries()) {
    const cell = cells.appendChild(value === null ? make("span.padding", "pad") : make("span", brief(value)));
    if (value === null) continue;
    cell.title = value;
    cell.style.background = `rgb(${colour(value / scale)})`;
    cell.style.color = Math.abs(value) > 0.68 * scale ? "#111" : "#fff";
    cell.classList.toggle("winner", tap === winner);
  }
  return make("figure", cells, make("figcaption", caption));
}

function step(id, label, value, kind = "div.step") {
  const number = Object.assign(make("data", precise(value)), { id, value, title: value });
  return make(kind, make("small", label), number);
}

// Terms, each of them [sign, element], that wrap on a narrow screen with their signs.
function equation(...terms) {
  const term = ([sign, element]) => make("div.term", sign && make("span.sign", sign), element);
  return make("div.equation", ...terms.map(term));
}

// The first op's result, then what each later op, such as ReLU, makes of it.
function outcome(stage, at, sign, label) {
  return results(stage, at).map((value, op) =>
    [op ? "→" : sign, step(`result-${op}`, op ? stage.ops[op] : label, value, "div.step.result")]);
}

const part = (title, remark, ...content) => make("div", make("h3", title, make("small", ...remark)), ...content);

function convolution(stage, at) {
  const [, height, width, depth] = stage.weights.shape, size = [height, width], taps = height * width;
  const filter = stage.channels[at.slot], first = Math.floor(filter / (stage.shape[2] / stage.groups)) * depth;
  const planes = range(depth).map((channel) => {
    const inputs = patch(stage, at, first + channel);
    const weights = range(taps).map((tap) => stage.weights[(at.slot * taps + tap) * depth + channel]);
    const products = inputs.map((value, tap) => (value ?? 0) * weights[tap] || 0);
    return { channel, inputs, weights, products, sum: total(products) };
  });
  const ranked = [...planes].sort((a, b) => Math.abs(b.sum) - Math.abs(a.sum));
  const rank = at.rank ?? 0, shown = ranked[rank], length = taps * depth;

  const turn = (text, label, to) => Object.assign(make("button", text), {
    ariaLabel: label, disabled: !ranked[to], onclick: () => inspect({ ...at, rank: to }),
  });
  const pager = make("span.pager", turn("‹", "Previous input channel", rank - 1), turn("›", "Next input channel", rank + 1));
  const which = [`input channel ${first + shown.channel}: number ${rank + 1} of ${depth} by its share of the sum`, pager];

  // An im2col row runs through the channels of one pixel, then those of the next.
  const strip = (key) => paintValues(1, length, range(length).map((i) => planes[i % depth][key][Math.floor(i / depth)]));
  const ticks = paint(1, length, (i) => (i % depth === shown.channel ? [94, 234, 212] : [0, 0, 0, 0]));
  ticks.className = "ticks";
  const row = at.row * stage.shape[1] + at.column, rows = stage.shape[0] * stage.shape[1];
  return [
    part("Patch times kernel", depth > 1 ? which : [], equation(
      ["", grid("patch", "input patch", shown.inputs, size)],
      ["×", grid("kernel", "kernel", shown.weights, size)],
      ["=", grid("products", "products", shown.products, size)],
      ...(depth > 1 ? [["→", step("share", "share", shown.sum)]] : []),
    )),
    part("A row of the im2col matrix times a column of weights",
      [`${height}×${width}×${depth} = ${counted(length)} numbers each`, depth > 1 ? "; those above are marked" : ""],
      make("div.strips",
        make("span", `row ${counted(row)} of ${counted(rows)}`), strip("inputs"),
        make("span", `× column ${filter} of ${stage.shape[2]}`), strip("weights"),
        make("span", "= products"), strip("products"),
        ...(depth > 1 ? [make("span"), ticks] : []))),
    equation(
      ["", step("sum", `sum of ${counted(length)} products`, total(planes.map((plane) => plane.sum)))],
      ...(stage.bias ? [["+", step("bias", "bias", stage.bias[at.slot])]] : []),
      ...outcome(stage, at, "=", "convolution"),
    ),
  ];
}

function pooling(stage, at) {
  const index = [at.row - stage.region[0], at.column - stage.region[1], at.slot];
  const inputs = patch(stage, at, at.slot), size = stage.window.size;
  const winner = stage.winners?.get(...index), arriving = stage.grad.get(...index), max = winner !== undefined;
  const shares = inputs.map((value, tap) => (value === null ? null : !max ? arriving / inputs.length : tap === winner ? arriving : 0));
  const look = { winner, roomy: true };
  return [make("div.passes",
    part("Forward", [max ? "the largest value in the window wins" : "the mean of the window"], equation(
      ["", grid("window", "window", inputs, size, look)],
      ...outcome(stage, at, "→", max ? "winner" : "mean"),
    )),
    part("Backward", [max ? "the winner gets all of the gradient" : "each value gets an equal share of the gradient"], equation(
      ["", grid("routed", "gradient passed back", shares, size, look)],
      ["←", step("arriving", `gradient of the score for ${page.classes[0].name}`, arriving)],
    )),
  )];
}

function working(stage, at) {
  if (stage.weights) return convolution(stage, at);
  if (stage.window) return pooling(stage, at);
  if (!stage.terms) return [equation(...outcome(stage, at, "", stage.ops[0]))];
  const term = (side) => stage.terms.get(side, at.row - stage.region[0], at.column - stage.region[1], at.slot);
  return [part("Two branches meet", ["each gets the whole gradient on the way back"], equation(
    ["", step("term-0", "one branch", term(0))],
    ["+", step("term-1", "the other", term(1))],
    ...outcome(stage, at, "=", "sum"),
  ))];
}

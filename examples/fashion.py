"""T-shirt, trouser or pullover? A network so small that every weight can be drawn.

--data may also be a CSV file, or a folder of them, with columns label,pixel1,...,pixel784.
"""

import numpy as np
import options

import minidl as md
from minidl import data, nn, optim, plots

NAMES = ["T-shirt", "trouser", "pullover"]

args = options.parse(options.parser("fashion", __doc__, epochs=500))

source = args.data if args.data and args.data.is_file() else data.fetch("fashion", args.data)
parts = [
    data.read_idx(images, images.with_name(images.name.replace("images-idx3", "labels-idx1")))
    for images in sorted(source.glob("*-images-idx3-ubyte*"))
] or [data.read_csv(path) for path in sorted(source.glob("*.csv")) or [source]]
x, y = data.concatenate(parts).arrays()
x, y = x[y < 3].reshape(-1, 784), y[y < 3]
spread = np.ptp(x, axis=0)
x = (x - x.min(axis=0)) / np.where(spread > 0, spread, 1)  # a constant column becomes 0, not NaN
train, test = data.split((x, y), 0.1, seed=args.seed)

model = nn.Sequential(
    nn.Dense(2, activation="sigmoid", init="normal"),  # one hidden layer, of two units
    nn.Dense(3, activation="sigmoid", init="normal"),
    input_shape=(784,),
).to(args.device)
for layer in model:
    layer.bias.assign(np.random.default_rng([args.seed, layer.units]).normal(size=layer.units))
print(md.summary(model))

# Rprop uses only the sign of each gradient, so every step looks at all of the data.
inputs = md.Tensor(train.arrays()[0], device=args.device)
targets = md.Tensor(np.eye(3)[train.labels], device=args.device)
optimizer, errors = optim.Rprop(model.parameters(), lr=0.1, step_sizes=(1e-10, 0.1)), []
for _ in range(args.epochs):
    optimizer.zero_grad()
    error = ((model(inputs) - targets) ** 2).sum() / 2
    error.backward()
    errors.append(error.item())
    if all(abs(weight.grad).max() <= 0.01 for weight in model.parameters()):
        break
    optimizer.step()
print(f"error {errors[-1]:.1f} after {len(errors)} steps")
plots.curves({"error": errors}, xlabel="step").savefig(args.out / "curves.png")

# A hidden unit has one weight for each pixel, so its weights make a picture.
figure = plots.figure(8, 5, "Weights: red is positive, blue negative")
axes = figure.add_subplot(xlim=(0, 8), ylim=(0, 5), aspect="equal")
axes.set_axis_off()
hidden, output = model
for unit, height in enumerate((3.65, 1.1)):
    pixels = hidden.weight.numpy()[:, unit].reshape(28, 28)
    limit = np.quantile(np.abs(pixels), 0.9)  # rarely lit pixels at the edge get huge weights
    box = (0.2, 2.3, height - 1.05, height + 1.05)
    axes.imshow(pixels, cmap="RdBu_r", vmin=-limit, vmax=limit, extent=box)
    axes.text(0.2, height + 1.12, f"hidden unit {unit + 1}, bias {hidden.bias[unit]:.1f}")
    for weight, end in zip(output.weight.numpy()[unit], (4.2, 2.4, 0.6)):
        color, width = "firebrick" if weight > 0 else "steelblue", 0.5 + min(abs(weight) / 3, 4)
        axes.plot([2.35, 6], [height, end], color=color, linewidth=width)
        label = {"bbox": {"color": "white"}, "ha": "center", "va": "center", "color": color}
        axes.text(3.45, 0.7 * height + 0.3 * end, f"{weight:.1f}", **label)
for name, bias, end in zip(NAMES, output.bias.numpy(), (4.2, 2.4, 0.6)):
    axes.text(6.15, end, f"{name}\nbias {bias:.1f}", va="center", fontsize=12)
figure.savefig(args.out / "network.png")

some_x, some_y = test.subset(slice(12)).arrays()
guess = md.predict(model, some_x)
print("true      predicted outputs")
for truth, label, outputs in zip(some_y, guess.labels, guess.outputs):
    print(f"{NAMES[truth]:10}{NAMES[label]:10}{' '.join(f'{value:.3f}' for value in outputs)}")
captions = [NAMES[label] for label in guess.labels]
colors = np.where(guess.labels == some_y, "black", "red")
figure = plots.images(some_x.reshape(-1, 28, 28), captions, columns=6, colors=colors)
figure.savefig(args.out / "predictions.png")

print(f"accuracy: test {md.evaluate(model, test).accuracy:.3f}")

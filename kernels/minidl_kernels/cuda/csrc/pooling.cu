// The caller defines Winner, the type of a tap's number, and the functions activate(x) and
// activation_grad(grad, y), which for a plain pool return their first argument.
// Each thread makes one pack of its kernel's first array.

#include "window.cu"

// Max-pool, then the activation. A tie goes to the first, and so does NaN.
KERNEL max_pool(Index count, Real* y, Winner* winners, const Real* x, Geometry g) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord out = unravel(i, g.out_height, g.out_width, g.channels);
    Pack<> best = {};
    Pack<Winner> winner = {};
    bool first = true;
    for (Index tap = 0; tap < g.size_y * g.size_x; tap++) {
        Index source = input_offset(g, out, tap);
        if (source < 0) continue;
        Pack<> value = load(x + source);
        UNROLL for (int k = 0; k < WIDTH; k++) {
            if (first || (!(value[k] <= best[k]) && best[k] == best[k])) {
                best[k] = value[k];
                winner[k] = (Winner)tap;
            }
        }
        first = false;
    }
    UNROLL for (int k = 0; k < WIDTH; k++) best[k] = activate(best[k]).values[0];
    store(y + i, best);
    store(winners + i, winner);
}

KERNEL max_pool_grad(Index count, Real* dx, const Real* grad, const Real* y,
                     const Winner* winners, Geometry g) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord in = unravel(i, g.height, g.width, g.channels);
    Pack<> sum = {};
    for_each_window(g, in, [&](Index position, Index tap) {
        Index out = position * g.channels + in.channel;
        Pack<Winner> winner = load(winners + out);
        Pack<> dy = load(grad + out), value = load(y + out);
        UNROLL for (int k = 0; k < WIDTH; k++)
            if (winner[k] == tap) sum[k] += activation_grad(dy[k], value[k]).values[0];
    });
    store(dx + i, sum);
}

DEVICE Pack<> averaged(Pack<> sum, const Geometry& g) {
    UNROLL for (int k = 0; k < WIDTH; k++) sum[k] /= g.size_y * g.size_x;
    return sum;
}

KERNEL avg_pool(Index count, Real* y, const Real* x, Geometry g) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord out = unravel(i, g.out_height, g.out_width, g.channels);
    Pack<> sum = {};
    for (Index tap = 0; tap < g.size_y * g.size_x; tap++)
        if (Index source = input_offset(g, out, tap); source >= 0) sum += load(x + source);
    store(y + i, averaged(sum, g));
}

KERNEL avg_pool_grad(Index count, Real* dx, const Real* grad, Geometry g) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord in = unravel(i, g.height, g.width, g.channels);
    Pack<> sum = {};
    for_each_window(g, in, [&](Index position, Index) {
        sum += load(grad + position * g.channels + in.channel);
    });
    store(dx + i, averaged(sum, g));
}

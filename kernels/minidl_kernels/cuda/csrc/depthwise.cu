// A convolution in which each channel has one filter of its own. As a matrix product it would have
// one column, so here the threads run along the channels instead.

#include "window.cu"
#include "reduce.cu"

DEVICE Pack<> times(Pack<> a, Pack<> b) {
    UNROLL for (int k = 0; k < WIDTH; k++) a[k] *= b[k];
    return a;
}

KERNEL depthwise(Index count, Real* y, const Real* x, const Real* w, const Real* bias, Geometry g) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord out = unravel(i, g.out_height, g.out_width, g.channels);
    Pack<> sum = bias ? load(bias + out.channel) : splat(0);
    for (Index tap = 0; tap < g.size_y * g.size_x; tap++)
        if (Index source = input_offset(g, out, tap); source >= 0)
            sum += times(load(x + source), load(w + tap * g.channels + out.channel));
    UNROLL for (int k = 0; k < WIDTH; k++) sum[k] = activate(sum[k]).values[0];
    store(y + i, sum);
}

KERNEL depthwise_input_grad(Index count, Real* dx, const Real* grad, const Real* w, Geometry g) {
    Index i = global_thread_id() * WIDTH;
    if (i >= count) return;
    Coord in = unravel(i, g.height, g.width, g.channels);
    Pack<> sum = {};
    for_each_window(g, in, [&](Index position, Index tap) {
        sum += times(load(grad + position * g.channels + in.channel),
                     load(w + tap * g.channels + in.channel));
    });
    store(dx + i, sum);
}

// A row of terms for each output pixel, and a column for each weight. `dw` is (blocks_y, weights).
KERNEL depthwise_weight_grad(Real* dw, const Real* grad, const Real* x, Geometry g,
                             ReduceConfig s) {
    auto terms = [&](Index pixel, Index column) {
        Index i = pixel * g.channels + column % g.channels;
        Coord out = unravel(i, g.out_height, g.out_width, g.channels);
        Index source = input_offset(g, out, column / g.channels);
        return Pack<Pack<>, 1>{source < 0 ? splat(0) : times(load(x + source), load(grad + i))};
    };
    sum_rows<1>(s, terms, [&](Index block_y, Index column, Sums<1> sums) {
        store(dw + block_y * s.columns + column, to_real(sums[0]));
    });
}

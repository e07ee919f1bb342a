// A convolution in which each channel has one filter of its own. As a matrix product it would have
// one column, so here the threads run along the channels instead.

#include "window.cu"
#include "reduce.cu"

DEVICE Pack<> times(Pack<> a, Pack<> b) {
    UNROLL for (int k = 0; k < WIDTH; k++) a[k] *= b[k];
    return a;
}

KERNEL depthwise(Index count, Real* y, const Real* x, const Real* w, const Real* bias, Geometry g) {
    Index i = thread_number() * WIDTH;
    if (i >= count) return;
    Place out = locate(i, g.out_height, g.out_width, g.channels);
    Pack<> sum = bias ? load(bias + out.channel) : same(0);
    for (Index tap = 0; tap < g.size_y * g.size_x; tap++)
        if (Index source = under(g, out, tap); source >= 0)
            sum += times(load(x + source), load(w + tap * g.channels + out.channel));
    UNROLL for (int k = 0; k < WIDTH; k++) sum[k] = activate(sum[k]).values[0];
    store(y + i, sum);
}

KERNEL depthwise_input_grad(Index count, Real* dx, const Real* grad, const Real* w, Geometry g) {
    Index i = thread_number() * WIDTH;
    if (i >= count) return;
    Place in = locate(i, g.height, g.width, g.channels);
    Pack<> sum = {};
    for_each_reader(g, in, [&](Index position, Index tap) {
        sum += times(load(grad + position * g.channels + in.channel),
                     load(w + tap * g.channels + in.channel));
    });
    store(dx + i, sum);
}

// A row of terms for each output pixel, and a column for each weight. `dw` is (slices, weights).
KERNEL depthwise_weight_grad(Real* dw, const Real* grad, const Real* x, Geometry g, Spread s) {
    auto terms = [&](Index pixel, Index column) {
        Index i = pixel * g.channels + column % g.channels;
        Place out = locate(i, g.out_height, g.out_width, g.channels);
        Index source = under(g, out, column / g.channels);
        return Pack<Pack<>, 1>{source < 0 ? same(0) : times(load(x + source), load(grad + i))};
    };
    sum_rows<1>(s, terms, [&](Index slice, Index column, Sums<1> sums) {
        store(dw + slice * s.columns + column, rounded(sums[0]));
    });
}

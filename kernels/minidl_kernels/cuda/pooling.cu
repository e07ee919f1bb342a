// The caller defines Winner, the type of a tap's number, and the functions activate(x) and
// activation_grad(grad, y), which for a plain pool return their first argument.

// Bias (if not null), max-pool and activation. A tie goes to the first, and so does NaN.
KERNEL max_pool(Index count, Real* y, Winner* winners, const Real* x, const Real* bias,
                Geometry g) {
    Index i = thread_number();
    if (i >= count) return;
    Place out = locate(i, g.out_height, g.out_width, g.channels);
    Real best = -INF;
    Index winner = -1;
    for (Index tap = 0; tap < g.size_y * g.size_x; tap++) {
        Index source = under(g, out, tap);
        if (source < 0) continue;
        Real value = bias ? x[source] + bias[out.channel] : x[source];
        if (winner < 0 || (!(value <= best) && best == best)) {
            best = value;
            winner = tap;
        }
    }
    y[i] = activate(best).values[0];
    winners[i] = (Winner)winner;
}

KERNEL max_pool_grad(Index count, Real* dx, const Real* grad, const Real* y,
                     const Winner* winners, Geometry g) {
    Index i = thread_number();
    if (i >= count) return;
    Place in = locate(i, g.height, g.width, g.channels);
    Real sum = 0;
    for_each_reader(g, in, [&](Index position, Index tap) {
        Index out = position * g.channels + in.channel;
        if (winners[out] == tap) sum += activation_grad(grad[out], y[out]).values[0];
    });
    dx[i] = sum;
}

KERNEL avg_pool(Index count, Real* y, const Real* x, Geometry g) {
    Index i = thread_number();
    if (i >= count) return;
    Place out = locate(i, g.out_height, g.out_width, g.channels);
    Real sum = 0;
    for (Index tap = 0; tap < g.size_y * g.size_x; tap++) {
        Index source = under(g, out, tap);
        if (source >= 0) sum += x[source];
    }
    y[i] = sum / (g.size_y * g.size_x);
}

KERNEL avg_pool_grad(Index count, Real* dx, const Real* grad, Geometry g) {
    Index i = thread_number();
    if (i >= count) return;
    Place in = locate(i, g.height, g.width, g.channels);
    Real sum = 0;
    for_each_reader(g, in, [&](Index position, Index) {
        sum += grad[position * g.channels + in.channel];
    });
    dx[i] = sum / (g.size_y * g.size_x);
}

// Every lane of a row leaves its value in shared memory, then combines those of all.
template <class Combine>
DEVICE double all_reduce(double value, Index lanes, Combine combine) {
    double* values = (double*)shared_memory;
    __syncthreads();
    values[threadIdx.x] = value;
    __syncthreads();
    values += threadIdx.x / lanes * lanes;
    double result = values[0];
    for (Index lane = 1; lane < lanes; lane++) result = combine(result, values[lane]);
    return result;
}

// `lanes` neighbouring threads share each row. Those past the last row still meet the barriers.
struct Row {
    Index number, first, end, width, lanes;  // this thread takes first, first + lanes, ...

    DEVICE Row(Index count, Index width, Index lanes) : width(width), lanes(lanes) {
        Index i = global_thread_id();
        number = i < count ? i / lanes : 0;
        first = number * width + i % lanes;
        end = i < count ? (number + 1) * width : 0;
    }

    DEVICE Index column(Index k) const { return k - number * width; }

    template <class Term>
    DEVICE double sum(Term term) const {
        double total = 0;
        for (Index k = first; k < end; k += lanes) total += term(k);
        return all_reduce(total, lanes, [](double a, double b) { return a + b; });
    }
};

KERNEL log_softmax(Index count, Real* y, const Real* x, Index classes, Index lanes) {
    Row row(count, classes, lanes);
    Real largest = -INF;  // subtracted, so that exp cannot overflow
    for (Index k = row.first; k < row.end; k += lanes) largest = x[k] > largest ? x[k] : largest;
    largest = (Real)all_reduce(largest, lanes, [](double a, double b) { return a > b ? a : b; });
    Real log_sum = log((Real)row.sum([&](Index k) { return exp(x[k] - largest); }));
    for (Index k = row.first; k < row.end; k += lanes) y[k] = x[k] - largest - log_sum;
}

// `statistics` holds the mean of each row, and then 1 / the standard deviation of each.
KERNEL layer_norm(Index count, Real* y, const Real* x, Index width, Index lanes, Real* statistics,
                  const Real* weight, const Real* bias, Real eps) {
    Row row(count, width, lanes);
    Real mean = (Real)(row.sum([&](Index k) { return x[k]; }) / width);
    Real variance = (Real)(row.sum([&](Index k) { return (x[k] - mean) * (x[k] - mean); }) / width);
    Real scale = 1 / sqrt(variance + eps);
    for (Index k = row.first; k < row.end; k += lanes)
        y[k] = (x[k] - mean) * scale * weight[row.column(k)] + bias[row.column(k)];
    if (row.first < row.end && row.column(row.first) == 0) {
        statistics[row.number] = mean;
        statistics[count / lanes + row.number] = scale;
    }
}

KERNEL layer_norm_grad(Index count, Real* dx, const Real* x, Index width, Index lanes,
                       const Real* statistics, const Real* weight, const Real* grad) {
    Row row(count, width, lanes);
    Real mean = statistics[row.number], scale = statistics[count / lanes + row.number];
    auto z = [&](Index k) { return (x[k] - mean) * scale; };
    auto dz = [&](Index k) { return grad[k] * weight[row.column(k)]; };
    Real offset = (Real)(row.sum(dz) / width);
    Real slope = (Real)(row.sum([&](Index k) { return dz(k) * z(k); }) / width);
    for (Index k = row.first; k < row.end; k += lanes)
        dx[k] = (dz(k) - offset - z(k) * slope) * scale;
}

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

// `lanes` neighbouring threads share each row of scores.
KERNEL log_softmax(Index count, Real* y, const Real* x, Index classes, Index lanes) {
    Index i = global_thread_id(), start = i < count ? i / lanes * classes : 0;
    Index first = start + i % lanes, end = i < count ? start + classes : 0;
    Real largest = -INF;  // subtracted, so that exp cannot overflow
    for (Index k = first; k < end; k += lanes) largest = x[k] > largest ? x[k] : largest;
    largest = (Real)all_reduce(largest, lanes, [](double a, double b) { return a > b ? a : b; });
    double sum = 0;
    for (Index k = first; k < end; k += lanes) sum += exp(x[k] - largest);
    Real log_sum = log((Real)all_reduce(sum, lanes, [](double a, double b) { return a + b; }));
    for (Index k = first; k < end; k += lanes) y[k] = x[k] - largest - log_sum;
}

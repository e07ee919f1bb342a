// The gradient of picking rows, some perhaps several times. Row rows[j] of dx is the sum of the
// rows of grad that order[starts[j]] up to order[starts[j + 1] - 1] name.
KERNEL index_add(Index count, Real* dx, const Real* grad, const long long* rows,
                const long long* starts, const long long* order, Index width) {
    Index i = global_thread_id();
    if (i >= count) return;
    Index j = i / width, column = i % width;
    Real sum = 0;
    for (long long k = starts[j]; k < starts[j + 1]; k++) sum += grad[order[k] * width + column];
    dx[rows[j] * width + column] = sum;
}

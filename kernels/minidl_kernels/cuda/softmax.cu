// One thread for each row of scores.
KERNEL log_softmax(Index count, Real* y, const Real* x, Index classes) {
    Index row = thread_number();
    if (row >= count) return;
    x += row * classes;
    y += row * classes;
    Real largest = -INF;  // subtracted, so that exp cannot overflow
    for (Index k = 0; k < classes; k++) largest = x[k] > largest ? x[k] : largest;
    double sum = 0;
    for (Index k = 0; k < classes; k++) sum += exp(x[k] - largest);
    Real log_sum = log((Real)sum);
    for (Index k = 0; k < classes; k++) y[k] = x[k] - largest - log_sum;
}

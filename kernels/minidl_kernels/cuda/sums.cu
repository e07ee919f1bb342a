// The first stage of a sum over all axes but the last. map.cu explains the macros.

// `count` is a multiple of the channels, so a thread stays within one channel while neighbouring
// threads read neighbouring elements. `partial` is (RESULTS, count).
KERNEL channel_sums(Index count, double* partial, Index size, OPERANDS) {
    Index first = thread_number();
    if (first >= count) return;
    double sums[RESULTS] = {};
    for (Index i = first; i < size; i += count) {
        auto terms = formula(READ(i));
        for (int k = 0; k < RESULTS; k++) sums[k] += terms.values[k];
    }
    for (int k = 0; k < RESULTS; k++) partial[k * count + first] = sums[k];
}

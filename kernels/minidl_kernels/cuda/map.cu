// elementwise.py defines formula(), the number of its RESULTS, and these macros:
//   OPERANDS   its inputs as parameters     READ(i)   their values at element i
//   OUTPUTS    its outputs as parameters    TARGETS   their names

// An output may also be an operand, which is how an optimizer updates in place.
KERNEL map(Index count, OUTPUTS, OPERANDS) {
    Index i = thread_number();
    if (i >= count) return;
    auto results = formula(READ(i));
    Real* targets[] = {TARGETS};
    for (int k = 0; k < RESULTS; k++) targets[k][i] = results.values[k];
}

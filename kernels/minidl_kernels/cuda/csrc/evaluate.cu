// The caller defines formula(), and RESULTS, the number of values that it gives.

// The formula, on each element of some packs.
template <class... Packs>
DEVICE Pack<Pack<>, RESULTS> evaluate(Packs... operands) {
    Pack<Pack<>, RESULTS> packs;
    UNROLL for (int k = 0; k < WIDTH; k++) {
        auto results = formula(operands[k]...);
        UNROLL for (int r = 0; r < RESULTS; r++) packs[r][k] = results.values[r];
    }
    return packs;
}

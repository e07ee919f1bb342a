// One optimizer step for many weights. updates.py defines the rule as formula(), with SETTINGS
// numbers for each weight, a table's CAPACITY in weights, and ARGUMENTS: the rule's
// arguments, made of ARRAY(n) and SETTING(n).

#include "evaluate.cu"

// For each weight, its first block, its size, its row of the settings, and the addresses of the
// weight, its state and, last, its gradient.
struct Table {
    Index first_block[CAPACITY], size[CAPACITY], row[CAPACITY];
    Real* arrays[CAPACITY][RESULTS + 1];
};

// An array's last pack may be short.
DEVICE Pack<> load_partial(const Real* from, Index count) {
    if (count >= WIDTH) return load(from);
    Pack<> pack;
    UNROLL for (int k = 0; k < WIDTH; k++) pack[k] = k < count ? from[k] : 0;
    return pack;
}

DEVICE void store_partial(Real* to, Pack<> pack, Index count) {
    if (count >= WIDTH) return store(to, pack);
    UNROLL for (int k = 0; k < WIDTH; k++)
        if (k < count) to[k] = pack[k];
}

#define ARRAY(n) load_partial(table.arrays[weight][n] + i, remaining)
#define SETTING(n) splat((Real)settings[table.row[weight] * SETTINGS + n])

KERNEL update(const __grid_constant__ Table table, Index weights, const double* settings,
              Real tiny) {
    Index block = blockIdx.x, weight = 0;
    for (Index end = weights; end - weight > 1;) {  // bisect for this block's weight
        Index middle = (weight + end) / 2;
        if (table.first_block[middle] <= block) weight = middle;
        else end = middle;
    }
    Index i = ((block - table.first_block[weight]) * blockDim.x + threadIdx.x) * WIDTH;
    Index remaining = table.size[weight] - i;
    if (remaining <= 0) return;
    auto results = evaluate(ARGUMENTS, splat(tiny));
    UNROLL for (int r = 0; r < RESULTS; r++)
        store_partial(table.arrays[weight][r] + i, results[r], remaining);
}

// One optimizer step for many weights. updates.py defines the rule as formula(), with SETTINGS
// numbers for each weight, the most weights that a table HOLDS, and ARGUMENTS: the rule's
// arguments, made of ARRAY(n) and SETTING(n).

#include "evaluate.cu"

// For each weight, its first block, its size, its row of the settings, and the addresses of the
// weight, its state and, last, its gradient.
struct Table {
    Index first_block[HOLDS], size[HOLDS], row[HOLDS];
    Real* arrays[HOLDS][RESULTS + 1];
};

// An array's last pack may be short.
DEVICE Pack<> load_some(const Real* from, Index count) {
    if (count >= WIDTH) return load(from);
    Pack<> pack;
    UNROLL for (int k = 0; k < WIDTH; k++) pack[k] = k < count ? from[k] : 0;
    return pack;
}

DEVICE void store_some(Real* to, Pack<> pack, Index count) {
    if (count >= WIDTH) return store(to, pack);
    UNROLL for (int k = 0; k < WIDTH; k++)
        if (k < count) to[k] = pack[k];
}

#define ARRAY(n) load_some(table.arrays[which][n] + i, left)
#define SETTING(n) same((Real)settings[table.row[which] * SETTINGS + n])

KERNEL update(const __grid_constant__ Table table, Index weights, const double* settings,
              Real tiny) {
    Index block = blockIdx.x, which = 0;
    for (Index end = weights; end - which > 1;) {  // bisect for this block's weight
        Index middle = (which + end) / 2;
        if (table.first_block[middle] <= block) which = middle;
        else end = middle;
    }
    Index i = ((block - table.first_block[which]) * blockDim.x + threadIdx.x) * WIDTH;
    Index left = table.size[which] - i;
    if (left <= 0) return;
    auto results = evaluate(ARGUMENTS, same(tiny));
    UNROLL for (int r = 0; r < RESULTS; r++)
        store_some(table.arrays[which][r] + i, results[r], left);
}

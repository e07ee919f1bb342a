// Steps through a grid, one thread after another, and checks everything that a thread does.
//
// The kernels are built with g++'s sanitizers, which call the functions below before each load and
// store, and on integer overflow. A fault ends the launch before it can harm the process.
//
// Where a block's threads work together, each has a stack of its own and runs until it must wait.

#include <setjmp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Dimensions {
    unsigned x;
} blockIdx, blockDim, threadIdx;

alignas(16) char shared_memory[227 << 10];

struct Buffer {
    char* start;
    size_t size, itemsize;
    unsigned* writers;  // for each element, 1 + the thread that wrote it; null if it is read-only
};

// Who has used four bytes of shared memory since the last barrier.
struct Word {
    unsigned era, writer, reader;  // as in Buffer; a reader of ~0 means several
    bool awaited;                  // a copy is on its way here
};

struct Copy {
    char* to;
    const char* from;  // null for zeros
    size_t size;
};

constexpr size_t STACK = 128 << 10, THREADS = 256, COPIES = 1024;

struct Thread {
    jmp_buf place;
    char* stack;
    enum { READY, AT_BARRIER, AT_WARP, DONE } state;
    Copy copies[COPIES];
    unsigned started;
};

static jmp_buf escape, scheduler;
static const char* fault;
static Buffer *buffers, *buffers_end;
static char* stack_top;
static unsigned thread, era;
static size_t shared_size;
static Word words[sizeof shared_memory / 4];
static Thread threads[THREADS];
static void (*kernel)(void**);
static void** kernel_arguments;

[[noreturn]] static void fail(const char* why) {
    fault = why;
    _longjmp(escape, 1);
}

static inline void check_shared(size_t offset, size_t size, bool store) {
    if (offset + size > shared_size) fail("an access beyond shared memory");
    for (Word* word = words + offset / 4; word < words + (offset + size + 3) / 4; word++) {
        if (word->era != era) word->era = era, word->writer = word->reader = 0;
        if (word->awaited) fail("shared memory used before its copy has arrived");
        if ((word->writer && word->writer != thread) ||
            (store && word->reader && word->reader != thread))
            fail("a race in shared memory");
        if (store) word->writer = thread;
        else word->reader = word->reader && word->reader != thread ? ~0u : thread;
    }
}

static inline void check(const char* address, size_t size, bool store) {
    if (address >= (char*)__builtin_frame_address(0) && address < stack_top) return;
    if (size_t offset = address - shared_memory; offset < sizeof shared_memory)
        return check_shared(offset, size, store);
    for (Buffer* buffer = buffers; buffer < buffers_end; buffer++) {
        size_t offset = address - buffer->start;
        if (offset >= buffer->size || offset + size > buffer->size) continue;
        if (!buffer->writers) {
            if (store) fail("a store to an input");
            return;
        }
        for (size_t i = offset / buffer->itemsize; i * buffer->itemsize < offset + size; i++) {
            if (buffer->writers[i] && buffer->writers[i] != thread) fail("a race between threads");
            if (store) buffer->writers[i] = thread;
        }
        return;
    }
    if (address != (char*)&blockIdx && address != (char*)&blockDim && address != (char*)&threadIdx)
        fail(store ? "a store out of bounds" : "a load out of bounds");
}

static void pause(decltype(Thread::state) state) {
    if (!shared_size) fail("a barrier in a launch without shared memory");
    threads[threadIdx.x].state = state;
    if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void serve() {
    while (true) pause(Thread::DONE), kernel(kernel_arguments);
}

static void resume(unsigned number) {
    Thread& me = threads[threadIdx.x = number];
    thread = blockIdx.x * blockDim.x + number + 1;
    if (_setjmp(scheduler)) return;
    if (me.stack) stack_top = me.stack + STACK, _longjmp(me.place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {me.stack = (char*)malloc(STACK), 0, STACK};
    makecontext(&context, serve, 0);
    setcontext(&context);
}

static void run_together() {
    memset(shared_memory, 255, shared_size);
    for (size_t i = 0; i < shared_size / 4; i++) words[i].awaited = false;
    for (unsigned i = 0; i < blockDim.x; i++) {
        if (!threads[i].stack) resume(i);
        threads[i].started = 0;
    }
    do {
        era++;
        for (unsigned warp = 0; warp < blockDim.x; warp += 32) do {
            for (unsigned i = warp; i < warp + 32 && i < blockDim.x; i++) {
                resume(i);
                if (threads[i].state != threads[warp].state) fail("a barrier that some lanes miss");
            }
        } while (threads[warp].state == Thread::AT_WARP);
        for (unsigned i = 0; i < blockDim.x; i += 32)
            if (threads[i].state != threads[0].state) fail("a barrier that some warps miss");
    } while (threads[0].state == Thread::AT_BARRIER);
}

extern "C" {

#define ACCESS(size)                                                              \
    void __asan_load##size##_noabort(char* address) { check(address, size, false); } \
    void __asan_store##size##_noabort(char* address) { check(address, size, true); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __asan_loadN_noabort(char* address, size_t size) { check(address, size, false); }
void __asan_storeN_noabort(char* address, size_t size) { check(address, size, true); }

#define OVERFLOW(name) \
    void __ubsan_handle_##name##_overflow() { fail("integer overflow or division by zero"); }
OVERFLOW(add) OVERFLOW(sub) OVERFLOW(mul) OVERFLOW(negate) OVERFLOW(divrem)
void __ubsan_handle_type_mismatch_v1() { fail("a misaligned access"); }

void __syncthreads() { pause(Thread::AT_BARRIER); }

// A copy lands as late as it may: when its thread waits for it.
void queue_copy(char* to, const char* from, size_t size) {
    if (((size_t)to | (size_t)from) % (size < 16 ? size : 16)) fail("a misaligned access");
    if (from) check(from, size, false);
    check_shared(to - shared_memory, size, true);
    for (size_t i = 0; i < size; i += 4) words[(to + i - shared_memory) / 4].awaited = true;
    Thread& me = threads[threadIdx.x];
    if (me.started == COPIES) fail("more copies at once than the emulation has room for");
    me.copies[me.started++] = {to, from, size};
}

void wait_for_copies() {
    for (Thread& me = threads[threadIdx.x]; me.started;) {
        auto [to, from, size] = me.copies[--me.started];
        for (size_t i = 0; i < size; i += 4) words[(to + i - shared_memory) / 4].awaited = false;
        check_shared(to - shared_memory, size, true);
        from ? memcpy(to, from, size) : memset(to, 0, size);
    }
}

// mma.m16n8k8, with the fragments as the PTX manual lays them out.
void multiply_in_warp(float* sums, const unsigned* left, const unsigned* right) {
    static float a[16][8], b[8][8];
    unsigned g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    auto cut = [](unsigned bits) { return __builtin_bit_cast(float, bits & ~0x1fff); };
    for (int i = 0; i < 4; i++) a[g + i % 2 * 8][q + i / 2 * 4] = cut(left[i]);
    for (int i = 0; i < 2; i++) b[q + i * 4][g] = cut(right[i]);
    pause(Thread::AT_WARP);
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 8; k++) sums[i] += a[g + i / 2 * 8][k] * b[k][2 * q + i % 2];
    pause(Thread::AT_WARP);
}

// Gives what went wrong, or null. Outputs come first among the buffers: one may be an input too.
const char* run_grid(void (*call)(void**), void** arguments, unsigned blocks, unsigned each,
                     size_t shared, Buffer* first, size_t count) {
    buffers = first, buffers_end = first + count, blockDim.x = each, thread = 0;
    kernel = call, kernel_arguments = arguments, shared_size = shared;
    stack_top = (char*)__builtin_frame_address(0);
    if (_setjmp(escape)) {
        for (Thread& stopped : threads) free(stopped.stack), stopped.stack = nullptr;
        return fault;
    }
    if (shared && each > THREADS) fail("more threads than the emulation has stacks for");
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        if (shared) run_together();
        else for (threadIdx.x = 0; threadIdx.x < each; threadIdx.x++) thread++, call(arguments);
    }
    return nullptr;
}
}

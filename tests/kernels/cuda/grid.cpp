// Steps through a grid, one thread after another, and checks everything that a thread does.
//
// The kernels are built with g++'s sanitizers, which call the functions below before each load and
// store, and on integer overflow. A fault ends the launch before it can harm the process.

#include <setjmp.h>
#include <stddef.h>

struct Dimensions {
    unsigned x;
} blockIdx, blockDim, threadIdx;

struct Buffer {
    char* start;
    size_t size, itemsize;
    unsigned* writers;  // for each element, 1 + the thread that wrote it; null if it is read-only
};

static jmp_buf escape;
static const char* fault;
static Buffer *buffers, *buffers_end;
static char* stack_top;
static unsigned thread;

[[noreturn]] static void fail(const char* why) {
    fault = why;
    longjmp(escape, 1);
}

static inline void check(char* address, size_t size, bool store) {
    if (address >= (char*)__builtin_frame_address(0) && address < stack_top) return;
    for (Buffer* buffer = buffers; buffer < buffers_end; buffer++) {
        size_t offset = address - buffer->start;
        if (offset >= buffer->size || offset + size > buffer->size) continue;
        if (!buffer->writers) {
            if (store) fail("a store to an input");
            return;
        }
        unsigned& writer = buffer->writers[offset >> __builtin_ctzl(buffer->itemsize)];
        if (writer && writer != thread) fail("a race between threads");
        if (store) writer = thread;
        return;
    }
    if (address != (char*)&blockIdx && address != (char*)&blockDim && address != (char*)&threadIdx)
        fail(store ? "a store out of bounds" : "a load out of bounds");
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

// Gives what went wrong, or null. Outputs come first among the buffers, since one may be an input too.
const char* run_grid(void (*call)(void**), void** arguments, unsigned blocks, unsigned threads,
                     Buffer* first, size_t count) {
    buffers = first, buffers_end = first + count, blockDim.x = threads, thread = 0;
    stack_top = (char*)__builtin_frame_address(0);
    if (setjmp(escape)) return fault;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) thread++, call(arguments);
    return nullptr;
}
}

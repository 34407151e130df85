/* The compiler's own 128-bit vectors, which become NEON on ARM and SSE2 on x86. */
#include <string.h>

#include "kernel.h"

#define LANES 8
#include "vector.h"

typedef uint8_t Bytes __attribute__((vector_size(2 * LANES)));
typedef uint64_t Halves __attribute__((vector_size(2 * LANES)));

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bytes are widened by putting zeros after them");

#if defined(__clang__)
#define SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define KEEP_LOOP
#else
#define SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, (Type){__VA_ARGS__})
#define KEEP_LOOP _Pragma("GCC unroll 1")
#endif

INLINE Vector zip_low(Vector a, Vector b) { return SHUFFLE(Vector, a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE Vector zip_high(Vector a, Vector b) { return SHUFFLE(Vector, a, b, 4, 12, 5, 13, 6, 14, 7, 15); }

INLINE Vector load_bytes(const uint8_t *from) {
    uint64_t eight;
    memcpy(&eight, from, sizeof eight);
    return (Vector)SHUFFLE(Bytes, ((Bytes)(Halves){eight, 0}), (Bytes){0}, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE void store_bytes(uint8_t *to, Vector value) {
    Bytes bytes = SHUFFLE(Bytes, (Bytes)value, (Bytes)value, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    memcpy(to, &bytes, LANES);
}

INLINE void stream_line(uint8_t *to, const int16_t *from) {
    for (int x = 0; x < LINE_BYTES; x += LANES) store_bytes(to + x, load(from + x));
}

INLINE void end_streams(void) {}
INLINE Vector doubled_low(Vector value) { return zip_low(value, value); }
INLINE Vector doubled_high(Vector value) { return zip_high(value, value); }
INLINE Vector load_groups(const int16_t *from, ptrdiff_t step) { return (void)step, load(from); }
INLINE void store_groups(int16_t *to, ptrdiff_t step, Vector value) { (void)step, store(to, value); }

/* Compilers find the one instruction for each of these in a loop over lanes, and not in whole vectors widened. */
#define BY_LANE(Type, Lane, name, value)                               \
    INLINE Type name(Type first, Type second) {                        \
        Lane as[LANES], bs[LANES], results[LANES];                     \
        memcpy(as, &first, sizeof as), memcpy(bs, &second, sizeof bs); \
        KEEP_LOOP for (int n = 0; n < LANES; n++) {                    \
            Lane a = as[n], b = bs[n];                                 \
            results[n] = (Lane)(value);                                \
        }                                                              \
        return memcpy(&first, results, sizeof results), first;         \
    }

BY_LANE(Vector, int16_t, smaller, a < b ? a : b)
BY_LANE(Vector, int16_t, larger, a > b ? a : b)
BY_LANE(Vector, int16_t, high_product, a * b >> 16)
BY_LANE(Vector, int16_t, rounded_product, (a * b + 16384) >> 15)
BY_LANE(Unsigned, uint16_t, unsigned_high_product, (uint32_t)a * b >> 16)

#include "render.h"

const Path portable_path = {"portable", render, shrink};

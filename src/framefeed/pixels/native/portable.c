/* The compiler's own 128-bit vectors, which become NEON on ARM and SSE2 on x86. */
#include <string.h>

#include "kernel.h"

#define LANES 8
#include "vector.h"

typedef uint8_t Bytes __attribute__((vector_size(LANES)));
typedef int32_t Wide __attribute__((vector_size(4 * LANES)));
typedef uint32_t WideUnsigned __attribute__((vector_size(4 * LANES)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Vector){__VA_ARGS__})
#endif
#define CONVERT __builtin_convertvector

INLINE Vector zip_low(Vector a, Vector b) { return SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11); }
INLINE Vector zip_high(Vector a, Vector b) { return SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15); }

INLINE Vector load_bytes(const uint8_t *from) {
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return CONVERT(bytes, Vector);
}

INLINE void store_bytes(uint8_t *to, Vector value) {
    Bytes bytes = CONVERT(value, Bytes);
    memcpy(to, &bytes, sizeof bytes);
}

INLINE Vector doubled_low(Vector value) { return zip_low(value, value); }
INLINE Vector doubled_high(Vector value) { return zip_high(value, value); }
INLINE Vector load_groups(const int16_t *from, ptrdiff_t step) { return (void)step, load(from); }
INLINE void store_groups(int16_t *to, ptrdiff_t step, Vector value) { (void)step, store(to, value); }
INLINE Vector smaller(Vector a, Vector b) { return choose(a < b, a, b); }
INLINE Vector larger(Vector a, Vector b) { return choose(a > b, a, b); }
INLINE Vector high_product(Vector a, Vector b) { return CONVERT(CONVERT(a, Wide) * CONVERT(b, Wide) >> 16, Vector); }

INLINE Vector rounded_product(Vector a, Vector b) {
    return CONVERT((CONVERT(a, Wide) * CONVERT(b, Wide) + 16384) >> 15, Vector);
}

INLINE Unsigned unsigned_high_product(Unsigned a, Unsigned b) {
    return CONVERT(CONVERT(a, WideUnsigned) * CONVERT(b, WideUnsigned) >> 16, Unsigned);
}

#include "render.h"

const Path portable_path = {"portable", render, shrink};

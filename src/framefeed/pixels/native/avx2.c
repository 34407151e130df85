/* The kernel on AVX2. Only this file is compiled for it, and module.c asks the processor first. */
#include "kernel.h"

#ifdef HAS_X86_PATHS
#include <immintrin.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC target("avx2")
#endif

#define LANES 16
#define INTRINSIC(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#include "x86.h"

INLINE Vector load_bytes(const uint8_t *from) { return (Vector)_mm256_cvtepu8_epi16(load_group(from)); }

INLINE void store_bytes(uint8_t *to, Vector value) {
    __m256i words = (__m256i)value;
    store_group(to, _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

INLINE void stream_line(uint8_t *to, const int16_t *from) {
    for (int x = 0; x < LINE_BYTES; x += 2 * LANES) {
        __m256i bytes = INTRINSIC(packus_epi16, load(from + x), load(from + x + LANES));
        _mm256_stream_si256((void *)(to + x), _mm256_permute4x64_epi64(bytes, 0xD8));
    }
}

INLINE Vector doubled_low(Vector value) {
    Vector spread = (Vector)_mm256_permute4x64_epi64((__m256i)value, 0xD8);
    return zip_low(spread, spread);
}

INLINE Vector doubled_high(Vector value) {
    Vector spread = (Vector)_mm256_permute4x64_epi64((__m256i)value, 0xD8);
    return zip_high(spread, spread);
}

INLINE Vector load_groups(const int16_t *from, ptrdiff_t step) {
    return (Vector)_mm256_inserti128_si256(_mm256_castsi128_si256(load_group(from)), load_group(from + step), 1);
}

INLINE void store_groups(int16_t *to, ptrdiff_t step, Vector value) {
    store_group(to, _mm256_castsi256_si128((__m256i)value));
    store_group(to + step, _mm256_extracti128_si256((__m256i)value, 1));
}

#include "render.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Path avx2_path = {"avx2", render, shrink};
#endif

/* The kernel on AVX-512. Only this file is compiled for it, and module.c asks the processor first. */
#include "kernel.h"

#ifdef HAS_X86_PATHS
#include <immintrin.h>
#include <string.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl")
#endif

#define LANES 32
#define INTRINSIC(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#include "x86.h"

INLINE Vector load_bytes(const uint8_t *from) {
    return (Vector)_mm512_cvtepu8_epi16(_mm256_loadu_si256((const void *)from));
}

INLINE void store_bytes(uint8_t *to, Vector value) { _mm256_storeu_si256((void *)to, _mm512_cvtepi16_epi8((__m512i)value)); }

INLINE void stream_line(uint8_t *to, const int16_t *from) {
    __m512i bytes = INTRINSIC(packus_epi16, load(from), load(from + LANES));
    _mm512_stream_si512((void *)to, _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), bytes));
}

INLINE Vector doubled_low(Vector value) {
    Vector spread = (Vector)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), (__m512i)value);
    return zip_low(spread, spread);
}

INLINE Vector doubled_high(Vector value) {
    Vector spread = (Vector)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), (__m512i)value);
    return zip_high(spread, spread);
}

INLINE Vector load_groups(const int16_t *from, ptrdiff_t step) {
    __m512i value = _mm512_broadcast_i32x4(load_group(from));
    value = _mm512_mask_broadcast_i32x4(value, 0x00F0, load_group(from + step));
    value = _mm512_mask_broadcast_i32x4(value, 0x0F00, load_group(from + 2 * step));
    return (Vector)_mm512_mask_broadcast_i32x4(value, 0xF000, load_group(from + 3 * step));
}

INLINE void store_groups(int16_t *to, ptrdiff_t step, Vector value) {
    store_group(to, _mm512_castsi512_si128((__m512i)value));
    store_group(to + step, _mm512_extracti32x4_epi32((__m512i)value, 1));
    store_group(to + 2 * step, _mm512_extracti32x4_epi32((__m512i)value, 2));
    store_group(to + 3 * step, _mm512_extracti32x4_epi32((__m512i)value, 3));
}

#include "render.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Path avx512_path = {"avx512", render, shrink};
#endif

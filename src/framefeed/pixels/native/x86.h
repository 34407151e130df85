/* The part of vector.h's list that AVX2 and AVX-512 spell alike. */
#include "vector.h"

INLINE __m128i load_group(const void *from) { return _mm_loadu_si128(from); }
INLINE void store_group(void *to, __m128i value) { _mm_storeu_si128(to, value); }
INLINE void end_streams(void) { _mm_sfence(); }
INLINE Vector zip_low(Vector a, Vector b) { return (Vector)INTRINSIC(unpacklo_epi16, a, b); }
INLINE Vector zip_high(Vector a, Vector b) { return (Vector)INTRINSIC(unpackhi_epi16, a, b); }
INLINE Vector smaller(Vector a, Vector b) { return (Vector)INTRINSIC(min_epi16, a, b); }
INLINE Vector larger(Vector a, Vector b) { return (Vector)INTRINSIC(max_epi16, a, b); }
INLINE Vector high_product(Vector a, Vector b) { return (Vector)INTRINSIC(mulhi_epi16, a, b); }
INLINE Vector rounded_product(Vector a, Vector b) { return (Vector)INTRINSIC(mulhrs_epi16, a, b); }
INLINE Unsigned unsigned_high_product(Unsigned a, Unsigned b) { return (Unsigned)INTRINSIC(mulhi_epu16, a, b); }

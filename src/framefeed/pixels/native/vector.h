/* Vectors of LANES 16-bit numbers. The kernel is written once over these, and each instruction set adds:
 *
 *   load_bytes, store_bytes     a byte for each lane, which must hold 0 to 255
 *   stream_line, end_streams    an aligned line of such bytes, past the caches; and the fence after the last one
 *   doubled_low, doubled_high   each lane of one half, twice
 *   load_groups, store_groups   each group of eight lanes at an address of its own, `step` numbers apart
 *   zip_low, zip_high           within each group, the lanes of one half of a and of b in turn
 *   smaller, larger
 *   high_product                a * b >> 16, and unsigned_high_product likewise
 *   rounded_product             (a * b + 16384) >> 15
 */
#define INLINE static inline __attribute__((always_inline))

typedef int16_t Vector __attribute__((vector_size(2 * LANES)));
typedef uint16_t Unsigned __attribute__((vector_size(2 * LANES)));
typedef uint32_t Pairs __attribute__((vector_size(2 * LANES)));
typedef int16_t Unaligned __attribute__((vector_size(2 * LANES), aligned(2)));

INLINE Vector load(const int16_t *from) { return *(const Unaligned *)from; }
INLINE void store(int16_t *to, Vector value) { *(Unaligned *)to = value; }
INLINE Vector all(int16_t value) { return (Vector){0} + value; }
INLINE Unsigned all_pairs(uint32_t pair) { return (Unsigned)((Pairs){0} + pair); }
INLINE Vector choose(Vector mask, Vector yes, Vector no) { return (yes & mask) | (no & ~mask); }

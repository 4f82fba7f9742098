// Quantized values. affinec/engines/table.py has the arithmetic, under `BlockCopies`.

struct BlockPlace {
    u64 read, write, stored_scale, wanted_scale;
};

struct alignas(16) BlockAxis {
    BlockPlace stride;
    u32 extent, multiplier, shift, unused;
};

struct alignas(16) BlockCopy {
    BlockPlace first;
    u64 read_step;  // from the first to the second element of an access that writes one byte
    double before, after;
    u32 accesses, first_axis, row, width;
    u8 axes, work, read_type, write_type, rounding, stored, wanted, quotient;
};

static_assert(sizeof(BlockAxis) == BLOCK_AXIS_BYTES && sizeof(BlockCopy) == BLOCK_COPY_BYTES, "tables");

INLINE u32 four_bit_code(float value, u32 codes) {
    if (magnitude_of(value) > Single::top) return codes == CODES_FP4 ? 7 : 15;
    // Adding a number whose last place is 1, or a half, rounds to a count of those.
    if (codes == CODES_INT4) return (bits_of((value < -8 ? -8 : value > 7 ? 7 : value) + 0x1.8p23f) + 8) & 15;
    const u32 magnitude = magnitude_of(value) < bits_of(6.0f) ? magnitude_of(value) : bits_of(6.0f);
    const u32 power = magnitude < bits_of(1.0f) ? bits_of(1.0f) : magnitude & u32(Single::top);
    const u32 places = bits_of(value_of(magnitude) + value_of(power + (22 << 23))) & 7;
    return (places + ((power - bits_of(1.0f)) >> 22)) | bits_of(value) >> 31 << 3;
}

INLINE float four_bit_value(u32 code, u32 codes) {
    if (codes == CODES_INT4) return float(int(code) - 8);
    const u32 magnitude = code & 7;
    return value_of((magnitude < 2 ? magnitude * bits_of(0.5f) : (magnitude << 22) + bits_of(0.5f)) | code >> 3 << 31);
}

INLINE BlockPlace locate(const Step &step, const BlockCopy &copy, u32 index) {
    BlockPlace place = copy.first;
#pragma unroll 1
    for (u32 a = 0; a < copy.axes; a++) {
        BlockAxis axis = entry<BlockAxis>(step.axes, copy.first_axis + a);
        u32 outer = (__umulhi(index, axis.multiplier) + index) >> axis.shift, coordinate = index - outer * axis.extent;
        place.read += coordinate * axis.stride.read;
        place.write += coordinate * axis.stride.write;
        place.stored_scale += coordinate * axis.stride.stored_scale;
        place.wanted_scale += coordinate * axis.stride.wanted_scale;
        index = outer;
    }
    return place;
}

// The elements of one access, just before they are quantized.
template <class Work, int Lanes>
INLINE void load_block_values(const BlockCopy &copy, const BlockPlace &place, float (&values)[Lanes]) {
    Work read[Lanes] = {};
    if (copy.stored >= CODES_FP4) {
        const u32 codes = Lanes > 1 ? *at<const u32>(place.read / 2) : *at<const u8>(place.read / 2) >> place.read % 2 * 4;
#pragma unroll
        for (int i = 0; i < Lanes; i++) read[i] = four_bit_value(codes >> 4 * i & 15, copy.stored);
    } else {
        load_values(place.read, copy.read_type, read);
    }
    const float factor = copy.stored ? *at<const float>(place.stored_scale) : 1;
#pragma unroll
    for (int i = 0; i < Lanes; i++) {
        read[i] *= Work(copy.before);
        if (copy.stored) read[i] = float(read[i]) * factor;
        values[i] = rounded(read[i], copy.rounding);
    }
}

// The same, divided by their factor if they are to be quantized. Vectors never have an f64 at either end.
template <int Lanes> INLINE void load_quotients(const BlockCopy &copy, const BlockPlace &place, float (&values)[Lanes]) {
    if (copy.read_type != TYPE_F64) load_block_values<float>(copy, place, values);
    else if constexpr (Lanes == 1) load_block_values<double>(copy, place, values);
    if (!copy.wanted) return;
    const float factor = *at<const float>(place.wanted_scale), reciprocal = 1 / factor;
#pragma unroll
    for (int i = 0; i < Lanes; i++) {
        if (copy.quotient == DIVIDE_BY_RECIPROCAL) {
            values[i] *= reciprocal;
            continue;
        }
        values[i] /= factor;
        if (copy.quotient == DIVIDE_ROUNDED) values[i] = rounded(values[i], copy.rounding);
        if (copy.wanted == CODES_FP4 && values[i] == 0) values[i] = 0;  // of either sign
    }
}

template <class Work, int Lanes>
INLINE void store_block_values(const BlockCopy &copy, const BlockPlace &place, const float (&values)[Lanes]) {
    Work result[Lanes];
#pragma unroll
    for (int i = 0; i < Lanes; i++) result[i] = Work(copy.wanted ? rounded(values[i], TYPE_F8E4M3) : values[i]) * Work(copy.after);
    store_values(place.write, copy.write_type, result);
}

// Writes the codes of one access: a word, a byte, or half of one.
template <int Lanes> INLINE void store_codes(const BlockCopy &copy, BlockPlace place, float (&values)[Lanes]) {
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < Lanes; i++) codes |= four_bit_code(values[i], copy.wanted) << 4 * i;
    if constexpr (Lanes > 1) {
        *at<u32>(place.write / 2) = codes;
    } else if (copy.width == 2) {
        place.read += copy.read_step;
        load_quotients(copy, place, values);
        *at<u8>(place.write / 2) = u8(codes | four_bit_code(values[0], copy.wanted) << 4);
    } else {  // another thread may write the other half
        u32 *word = at<u32>(place.write / 8 * 4);
        atomicAnd(word, ~(15u << place.write % 8 * 4));
        atomicOr(word, codes << place.write % 8 * 4);
    }
}

template <int Lanes> INLINE void run_block_access(const BlockCopy &copy, const BlockPlace &place) {
    float values[Lanes] = {};
    load_quotients(copy, place, values);
    if (copy.work == BLOCK_MAXIMA) {
        u32 largest = 0;
#pragma unroll
        for (int i = 0; i < Lanes; i++)
            if (magnitude_of(values[i]) > largest) largest = magnitude_of(values[i]);
        // A maximum only grows, so a stale read costs at most a needless atomic operation.
        if (largest > *at<const u32>(place.wanted_scale)) atomicMax(at<u32>(place.wanted_scale), largest);
    } else if (copy.wanted >= CODES_FP4) {
        store_codes(copy, place, values);
    } else if (copy.write_type != TYPE_F64) {
        store_block_values<float>(copy, place, values);
    } else if constexpr (Lanes == 1) {
        store_block_values<double>(copy, place, values);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) run_blocks(Step step) {
    const auto tile = find_tile<BlockCopy>(step, COPY_ACCESSES);
    const BlockCopy &copy = tile.copy;
#pragma unroll 1
    for (u32 i = 0, index = tile.first; i < COPY_ACCESSES && index < copy.accesses; i++, index += THREADS) {
        if (copy.width == SINGLE_LANES) run_block_access<SINGLE_LANES>(copy, locate(step, copy, index));
        else run_block_access<1>(copy, locate(step, copy, index));
    }
}

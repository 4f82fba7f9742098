// Table-driven strided copies, casts, sums, checksums, quantizing and merges. One launch runs a whole step.
//
// A copy is a number of accesses, cut into tiles. A block takes one tile, finds its copy by binary search, and turns
// the flat index of each access into two addresses. A copy that repeats has its tiles once for each pair of base
// addresses. affinec/engines/cuda/tables.py builds the tables, and defines the names in capitals on the compiler's
// command line.
//
// Rounding is done in integers, so that every device gives the bits of the host engine.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

struct alignas(16) Axis {
    u64 read_stride, write_stride;
    u32 extent, multiplier, shift, unused;
};

struct alignas(16) Copy {
    u64 read, write;
    double factor;
    u32 accesses;
    u32 first_axis;  // the innermost
    u32 terms;       // of a sum: this record and those after it
    u32 row;         // the checksum that it adds to
    u32 width;       // of an access: bytes for a move or a fill, else elements
    u32 times;       // that it runs
    u32 first_base;  // if it repeats: time n adds this pair of base addresses plus n to `read` and `write`
    u32 unused[2];
    u8 kind, axes, read_type, write_type;
};

struct Step {
    u64 copies, first_tiles, count, axes, bases, sums;
};

static_assert(sizeof(Axis) == AXIS_BYTES && sizeof(Copy) == COPY_BYTES && sizeof(Step) == STEP_BYTES, "tables");

// Memory

template <class T> INLINE T *at(u64 address) { return static_cast<T *>(__cvta_global_to_generic(address)); }

template <class T> INLINE T entry(u64 table, u64 index) { return *at<const T>(table + index * sizeof(T)); }

template <int Size> struct alignas(Size < 16 ? Size : 16) Vector {
    u32 word[Size / 4];
};

template <class T, int Size> INLINE T lane_of(const Vector<Size> &vector, int lane) {
    u64 bits = vector.word[lane * sizeof(T) / 4] >> lane * sizeof(T) % 4 * 8;
    if constexpr (sizeof(T) == 8) bits |= u64(vector.word[2 * lane + 1]) << 32;
    return T(bits);
}

// The lane must be zero before.
template <class T, int Size> INLINE void set_lane(Vector<Size> &vector, int lane, T bits) {
    vector.word[lane * sizeof(T) / 4] |= u32(bits) << lane * sizeof(T) % 4 * 8;
    if constexpr (sizeof(T) == 8) vector.word[2 * lane + 1] = u32(bits >> 32);
}

INLINE u32 size_of(u32 type) { return TYPE_SIZES >> 4 * type & 15; }

// One element, at any address.
INLINE u64 load_element(u64 address, u32 size) {
    if (address & (size - 1)) {
        u64 bits = 0;
#pragma unroll 1
        for (u32 i = 0; i < size; i++) bits |= u64(*at<const u8>(address + i)) << 8 * i;
        return bits;
    }
    if (size == 1) return *at<const u8>(address);
    if (size == 2) return *at<const u16>(address);
    if (size == 4) return *at<const u32>(address);
    return *at<const u64>(address);
}

template <class T> INLINE void store_element(u64 address, T bits) {
    if (address % sizeof(T)) {
#pragma unroll
        for (u32 i = 0; i < sizeof(T); i++) *at<u8>(address + i) = u8(bits >> 8 * i);
    } else {
        *at<T>(address) = bits;
    }
}

// Addresses

template <class Record> struct TileOf {
    u64 number;  // of its copy
    Record copy;
    u32 first;  // this thread's first access; the others follow at steps of THREADS
};

typedef TileOf<Copy> Tile;

template <class Record = Copy> INLINE TileOf<Record> find_tile(const Step &step, u32 per_thread) {
    u32 low = 0, high = u32(step.count);
    while (high - low > 1) {
        u32 middle = low + (high - low) / 2;
        if (entry<u32>(step.first_tiles, middle) <= blockIdx.x) low = middle;
        else high = middle;
    }
    u32 tile = blockIdx.x - entry<u32>(step.first_tiles, low);
    return {low, entry<Record>(step.copies, low), tile * THREADS * per_thread + threadIdx.x};
}

struct alignas(16) Place {
    u64 read, write;
};

// For a copy that repeats: moves the tile to the time that it belongs to.
INLINE void find_time(const Step &step, Tile &tile) {
    constexpr u32 accesses = THREADS * COPY_ACCESSES;
    const u32 number = blockIdx.x - entry<u32>(step.first_tiles, tile.number);
    const u32 tiles = (tile.copy.accesses + accesses - 1) / accesses;
    const Place base = entry<Place>(step.bases, u64(tile.copy.first_base) + number / tiles);
    tile.copy.read += base.read;
    tile.copy.write += base.write;
    tile.first = number % tiles * accesses + threadIdx.x;
}

// The addresses of N accesses. Division by multiply and shift is exact for indices below 2^31.
template <int N> INLINE void locate(const Step &step, const Copy &copy, u32 first, Place (&places)[N]) {
    u32 index[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
        index[i] = first + i * THREADS;
        places[i] = {copy.read, copy.write};
    }
#pragma unroll 1
    for (u32 a = 0; a < copy.axes; a++) {
        Axis axis = entry<Axis>(step.axes, copy.first_axis + a);
#pragma unroll
        for (int i = 0; i < N; i++) {
            u32 outer = (__umulhi(index[i], axis.multiplier) + index[i]) >> axis.shift;
            u32 coordinate = index[i] - outer * axis.extent;
            places[i].read += coordinate * axis.read_stride;
            places[i].write += coordinate * axis.write_stride;
            index[i] = outer;
        }
    }
}

INLINE Place locate(const Step &step, const Copy &copy, u32 index) {
    Place place[1];
    locate(step, copy, index, place);
    return place[0];
}

// Moves and fills: all of a thread's loads are issued before its first store.

template <class T> INLINE void move(const Step &step, const Tile &tile) {
    Place places[COPY_ACCESSES];
    T values[COPY_ACCESSES] = {};
    locate(step, tile.copy, tile.first, places);
    if (tile.copy.kind == MOVE) {
#pragma unroll
        for (int i = 0; i < COPY_ACCESSES; i++)
            if (tile.first + i * THREADS < tile.copy.accesses) values[i] = *at<const T>(places[i].read);
    }
#pragma unroll
    for (int i = 0; i < COPY_ACCESSES; i++)
        if (tile.first + i * THREADS < tile.copy.accesses) *at<T>(places[i].write) = values[i];
}

// Transposes: a thread turns a square in its registers, so that its loads and its stores are all vectors.
// The innermost axis has the strides between the rows of a square, as they are read and as they are written.

template <class T, int Side> INLINE void transpose(const Step &step, const Tile &tile) {
    typedef Vector<Side * sizeof(T)> Row;
    const Axis between = entry<Axis>(step.axes, tile.copy.first_axis);
    const u32 start = tile.first - threadIdx.x;
#pragma unroll 1
    for (u32 i = threadIdx.x * Side; i < THREADS * COPY_ACCESSES && start + i < tile.copy.accesses; i += THREADS * Side) {
        const Place corner = locate(step, tile.copy, start + i);
        Row rows[Side];
#pragma unroll
        for (int row = 0; row < Side; row++) rows[row] = *at<const Row>(corner.read + row * between.read_stride);
#pragma unroll
        for (int column = 0; column < Side; column++) {
            Row turned = {};
#pragma unroll
            for (int row = 0; row < Side; row++) set_lane(turned, row, lane_of<T>(rows[row], column));
            *at<Row>(corner.write + column * between.write_stride) = turned;
        }
    }
}

// Floating formats

template <class Storage, int Exponent, int Mantissa, bool Infinite = true> struct Format {
    typedef Storage Bits;
    static constexpr int size = sizeof(Storage), exponent = Exponent, mantissa = Mantissa;
    static constexpr int bias = (1 << (Exponent - 1)) - 1, sign = Exponent + Mantissa;
    static constexpr u64 nan = (u64(1) << sign) - 1;
    // Infinity, or where there is none the largest number. Every magnitude above it is a NaN.
    static constexpr u64 top = Infinite ? nan >> Mantissa << Mantissa : nan - 1;
    static constexpr bool infinite = Infinite;
};

typedef Format<u64, 11, 52> Double;
typedef Format<u32, 8, 23> Single;

template <class Work> struct FormatOf : Single {};
template <> struct FormatOf<double> : Double {};

// Calls `body` with the format of a dtype. Work in f32 never meets an f64.
template <class Work, class Body> INLINE void with_format(u32 type, Body body) {
    if (type == TYPE_BF16) body(Format<u16, 8, 7>());
    else if (type == TYPE_F32) body(Single());
    else if (type == TYPE_F16) body(Format<u16, 5, 10>());
    else if (type == TYPE_F8E4M3) body(Format<u8, 4, 3, false>());
    else if (type == TYPE_F8E5M2) body(Format<u8, 5, 2>());
    else if constexpr (sizeof(Work) == 8) body(Double());
}

INLINE u32 bits_of(float x) { return __float_as_uint(x); }
INLINE u64 bits_of(double x) { return __double_as_longlong(x); }
INLINE float value_of(u32 bits) { return __uint_as_float(bits); }
INLINE double value_of(u64 bits) { return __longlong_as_double(bits); }

template <class Work, class F> INLINE Work decode(typename F::Bits bits) {
    if constexpr (F::size >= 4) {
        return Work(value_of(bits));
    } else if constexpr (F::exponent == Single::exponent) {
        return Work(value_of(u32(bits) << 16));
    } else {
        // In the low end of an f32's exponent, the number is too small by a power of two, subnormals included.
        u32 magnitude = bits & u32(F::nan), moved = magnitude << (Single::mantissa - F::mantissa);
        u32 wide = bits_of(value_of(moved) * value_of(u32(2 * Single::bias - F::bias) << Single::mantissa));
        if (magnitude >= (F::infinite ? F::top : F::nan)) wide = moved | u32(Single::top);
        return Work(value_of(wide | u32(bits) >> F::sign << Single::sign));
    }
}

// Rounds to nearest even.
template <class F, class Work> INLINE typename F::Bits encode(Work value) {
    typedef FormatOf<Work> W;
    typedef typename W::Bits Wide;
    Wide bits = bits_of(value), magnitude = bits & Wide(W::nan), narrow = magnitude;
    if constexpr (F::size < W::size) {
        constexpr int dropped = W::mantissa - F::mantissa;
        constexpr Wide rebias = Wide(W::bias - F::bias) << W::mantissa, half = Wide(1) << (dropped - 1);
        narrow = (magnitude - rebias + half - 1 + (magnitude >> dropped & 1)) >> dropped;
        if constexpr (F::exponent < W::exponent) {
            // Adding a number whose last place is the smallest subnormal rounds to a count of them.
            constexpr Wide pivot = rebias + (Wide(1 + dropped) << W::mantissa);
            if (magnitude < rebias + (Wide(1) << W::mantissa))
                narrow = bits_of(value_of(magnitude) + value_of(pivot)) - pivot;
            if (narrow > Wide(F::top)) narrow = Wide(F::top);
        }
    }
    return typename F::Bits(magnitude > Wide(W::top) ? Wide(F::nan) : narrow | bits >> W::sign << F::sign);
}

// Conversions: casts, scales and sums

template <class Work, int Lanes> INLINE void load_values(u64 address, u32 type, Work (&values)[Lanes]) {
    with_format<Work>(type, [&](auto format) {
        typedef decltype(format) F;
        if constexpr (Lanes == 1) {
            values[0] = decode<Work, F>(typename F::Bits(load_element(address, F::size)));
        } else {
            Vector<Lanes * F::size> raw = *at<const Vector<Lanes * F::size>>(address);
#pragma unroll
            for (int i = 0; i < Lanes; i++) values[i] = decode<Work, F>(lane_of<typename F::Bits>(raw, i));
        }
    });
}

template <class Work, int Lanes> INLINE void store_values(u64 address, u32 type, const Work (&values)[Lanes]) {
    with_format<Work>(type, [&](auto format) {
        typedef decltype(format) F;
        if constexpr (Lanes == 1) {
            store_element(address, encode<F>(values[0]));
        } else {
            Vector<Lanes * F::size> raw = {};
#pragma unroll
            for (int i = 0; i < Lanes; i++) set_lane(raw, i, encode<F>(values[i]));
            *at<Vector<Lanes * F::size>>(address) = raw;
        }
    });
}

template <class Work, int Lanes> INLINE void convert(const Step &step, const Tile &tile) {
    const Copy &copy = tile.copy;
    const Work factor = Work(copy.factor);
#pragma unroll 1
    for (u32 i = 0, index = tile.first; i < COPY_ACCESSES && index < copy.accesses; i++, index += THREADS) {
        Place place = locate(step, copy, index);
        Work sum[Lanes] = {};
        load_values(place.read, copy.read_type, sum);
#pragma unroll 1
        for (u32 term = 1; term < copy.terms; term++) {
            Work addend[Lanes] = {};
            load_values(locate(step, entry<Copy>(step.copies, tile.number + term), index).read, copy.read_type, addend);
#pragma unroll
            for (int lane = 0; lane < Lanes; lane++) sum[lane] += addend[lane];
        }
#pragma unroll
        for (int lane = 0; lane < Lanes; lane++) sum[lane] *= factor;
        store_values(place.write, copy.write_type, sum);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) run_copies(Step step) {
    Tile tile = find_tile(step, COPY_ACCESSES);
    if (tile.copy.times > 1) find_time(step, tile);
    const u32 width = tile.copy.width;
    if (tile.first >= tile.copy.accesses) return;
    if (tile.copy.kind == CONVERT_SINGLE) {
        if (width == 1) convert<float, 1>(step, tile);
        else convert<float, SINGLE_LANES>(step, tile);
    } else if (tile.copy.kind == CONVERT_DOUBLE) {
        if (width == 1) convert<double, 1>(step, tile);
        else convert<double, DOUBLE_LANES>(step, tile);
    } else if (tile.copy.kind == TRANSPOSE) {
        const u32 size = size_of(tile.copy.read_type);
        if (size == 1) transpose<u8, 8>(step, tile);
        else if (size == 2) transpose<u16, 8>(step, tile);
        else if (size == 4) transpose<u32, 4>(step, tile);
        else transpose<u64, 2>(step, tile);
    } else if (width == 16) move<Vector<16>>(step, tile);
    else if (width == 8) move<u64>(step, tile);
    else if (width == 4) move<u32>(step, tile);
    else if (width == 2) move<u16>(step, tile);
    else move<u8>(step, tile);
}

// Checksums: the write address of an access is the index of its first element in the tensor.

INLINE u64 hash(u64 bits, u64 index) {
    u64 x = bits + (index + 1) * HASH_STEP;
    x = (x ^ x >> 30) * HASH_MIX_0;
    x = (x ^ x >> 27) * HASH_MIX_1;
    return x ^ x >> 31;
}

// Every thread of a warp must call it.
INLINE void add_to_checksum(const Step &step, u32 row, u64 sum) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
    if (threadIdx.x % 32 == 0 && sum) atomicAdd(at<u64>(step.sums + sizeof(u64) * row), sum);
}

template <class T> INLINE u64 hash_vector(Place place) {
    const Vector<SINGLE_LANES * sizeof(T)> raw = *at<const Vector<SINGLE_LANES * sizeof(T)>>(place.read);
    u64 sum = 0;
#pragma unroll
    for (int lane = 0; lane < SINGLE_LANES; lane++) sum += hash(lane_of<T>(raw, lane), place.write + lane);
    return sum;
}

template <class Work, int Lanes> INLINE u64 hash_converted(const Copy &copy, Place place) {
    Work values[Lanes] = {};
    u64 sum = 0;
    load_values(place.read, copy.read_type, values);
    with_format<Work>(copy.write_type, [&](auto format) {
#pragma unroll
        for (int lane = 0; lane < Lanes; lane++)
            sum += hash(encode<decltype(format)>(values[lane] * Work(copy.factor)), place.write + lane);
    });
    return sum;
}

INLINE u64 hash_access(const Copy &copy, Place place) {
    const bool alone = copy.width == 1;
    const u32 size = size_of(copy.read_type);
    if (copy.kind == FILL) return hash(0, place.write);
    if (copy.kind == CONVERT_SINGLE)
        return alone ? hash_converted<float, 1>(copy, place) : hash_converted<float, SINGLE_LANES>(copy, place);
    if (copy.kind == CONVERT_DOUBLE)
        return alone ? hash_converted<double, 1>(copy, place) : hash_converted<double, DOUBLE_LANES>(copy, place);
    if (alone) return hash(load_element(place.read, size), place.write);
    if (size == 1) return hash_vector<u8>(place);
    if (size == 2) return hash_vector<u16>(place);
    if (size == 4) return hash_vector<u32>(place);
    return hash_vector<u64>(place);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) sum_hashes(Step step) {
    const Tile tile = find_tile(step, HASH_ACCESSES);
    const Copy &copy = tile.copy;
    u64 sum = 0;
#pragma unroll 1
    for (u32 i = 0, index = tile.first; i < HASH_ACCESSES && index < copy.accesses; i++, index += THREADS)
        sum += hash_access(copy, locate(step, copy, index));
    add_to_checksum(step, copy.row, sum);
}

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

INLINE u32 magnitude_of(float x) { return bits_of(x) & u32(Single::nan); }

template <class Work> INLINE float rounded(Work value, u32 type) {
    float result = 0;
    with_format<float>(type, [&](auto format) { result = decode<float, decltype(format)>(encode<decltype(format)>(value)); });
    return result;
}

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

// Scales. affinec/engines/table.py has the fields and the arithmetic, under `SCALE_RUN`.

struct ScaleRun {
    u64 work, rule, codes, dtype, scale_type, count, read, scales, factors, global_scale;
    u64 accesses, number;
};

static_assert(sizeof(ScaleRun) == SCALE_RUN_BYTES, "tables");

constexpr float LEAST_POWER = 0x1p-127f;

// By their bits, so that a NaN stays.
INLINE float at_least(float value, float least) { return bits_of(value) < bits_of(least) ? least : value; }

INLINE float instead_of(float number, float value, float other) { return value == number ? other : value; }

INLINE float power_of(u32 exponent) {
    return exponent == 255 ? value_of(u32(Single::nan)) : at_least(value_of(exponent << 23), LEAST_POWER);
}

INLINE float global_scale_of(const ScaleRun &run, float maximum) {
    if (run.rule == RULE_MODELOPT) return instead_of(0, maximum / 2688, 1);
    const float inverse = rounded(1 / at_least(maximum, run.dtype == TYPE_F16 ? 0x1p-14f : 0x1p-126f), run.dtype);
    return instead_of(value_of(u32(Single::top)), rounded(inverse * 2688, run.dtype), 1);
}

INLINE u32 exponent_of(const ScaleRun &run, float maximum) {
    const bool is_fp4 = run.codes == CODES_FP4;
    if (run.rule == RULE_RCEIL) {
        const float ratio = maximum / (is_fp4 ? 6 : 448);
        return ratio <= LEAST_POWER ? 0 : (bits_of(ratio) + (1 << 23) - 1) >> 23;
    }
    if (run.rule == RULE_EVEN && run.dtype == TYPE_F16) {  // affinec/engines/host/scales.py says why
        if (maximum < 0x1.8p-15f) return Single::bias;
        maximum = at_least(maximum, 0x1p-14f);
    }
    const u32 exponent = (bits_of(maximum) + (run.rule == RULE_EVEN ? 1 << 21 : 0)) >> 23, headroom = is_fp4 ? 2 : 8;
    return exponent < headroom ? 0 : exponent - headroom;
}

INLINE float scale_of(const ScaleRun &run, float maximum, float global_scale) {
    if (run.rule == RULE_FP8 || run.rule == RULE_FP8_POWER_OF_TWO) {
        const float scale = at_least(maximum, 1e-4f) / 448;
        if (run.rule == RULE_FP8 || bits_of(maximum) >= Single::top) return scale;
        return value_of((bits_of(scale) + (1 << 23) - 1) & u32(Single::top));
    }
    if (bits_of(maximum) >= Single::top) return value_of(u32(Single::nan));
    if (run.work == MAKE_GLOBAL) return global_scale_of(run, maximum);
    if (run.rule == RULE_ABSMAX) {
        const float epsilon = run.dtype == TYPE_BF16 ? 0x1p-7f : run.dtype == TYPE_F16 ? 0x1p-10f : 0x1p-23f;
        return instead_of(0, rounded(maximum / (run.codes == CODES_INT4 ? 7.5f : 448), run.dtype), epsilon);
    }
    if (run.rule == RULE_QAT) return at_least(maximum / 7, 1e-5f);
    if (run.rule == RULE_NVFP4)
        return instead_of(0, rounded(global_scale * rounded(maximum / 6, run.dtype), TYPE_F8E4M3), 0.125f);
    if (run.rule == RULE_MODELOPT)
        return rounded(at_least(instead_of(0, maximum / (global_scale * 6), 1), 0x1p-9f), TYPE_F8E4M3);
    return power_of(exponent_of(run, maximum));
}

INLINE void make_scale(const ScaleRun &run, u32 index) {
    const bool has_global = (run.rule == RULE_NVFP4 || run.rule == RULE_MODELOPT) && run.work != MAKE_GLOBAL;
    const float global_scale = has_global ? *at<const float>(run.global_scale) : 1;
    const u64 offset = u64(index) * size_of(run.scale_type);
    float scale[1] = {};
    if (run.work == MAKE_STORED) {
        if (run.scale_type == TYPE_U8) scale[0] = power_of(*at<const u8>(run.read + offset));
        else load_values(run.read + offset, run.scale_type, scale);
    } else {
        scale[0] = scale_of(run, entry<float>(run.read, index), global_scale);
        if (run.scale_type == TYPE_U8) *at<u8>(run.scales + offset) = u8(bits_of(scale[0]) >> 23);
        else store_values(run.scales + offset, run.scale_type, scale);
        if (run.work == MAKE_GLOBAL) return;
        if (run.rule == RULE_FLOOR) scale[0] = at_least(scale[0], 2 * LEAST_POWER);
        if (run.rule == RULE_RCEIL) scale[0] = instead_of(LEAST_POWER, scale[0], 1);
    }
    *at<float>(run.factors + sizeof(float) * index) = run.rule == RULE_NVFP4 ? scale[0] / global_scale : scale[0] * global_scale;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) run_scales(Step step) {
    const auto tile = find_tile<ScaleRun>(step, COPY_ACCESSES);
#pragma unroll 1
    for (u32 i = 0, index = tile.first; i < COPY_ACCESSES && index < tile.copy.count; i++, index += THREADS)
        make_scale(tile.copy, index);
}

// Low-rank factors, merged into weights. affinec/engines/table.py has the fields and the arithmetic, under `MERGE`.

struct Merge {
    u64 rows, columns, rank;
    u64 read, read_row, read_column, read_type, write, write_row, write_column, write_type;
    u64 left, left_step, right, right_step, scales, row_gains, column_gains;
    u64 accesses, number;
};

static_assert(sizeof(Merge) == MERGE_BYTES, "tables");

extern "C" __global__ void __launch_bounds__(THREADS, 2) run_merges(Step step) {
    const auto tile = find_tile<Merge>(step, COPY_ACCESSES);
    const Merge &box = tile.copy;
#pragma unroll 1
    for (u32 i = 0, index = tile.first; i < COPY_ACCESSES && index < box.accesses; i++, index += THREADS) {
        const u32 row = index / u32(box.columns), column = index % u32(box.columns);
        float value[1] = {};
        load_values(box.read + row * box.read_row + column * box.read_column, u32(box.read_type), value);
        double sum = value[0];
        for (u32 k = 0; k < box.rank; k++) {
            const double left = entry<double>(box.scales, k) * entry<float>(box.left + k * box.left_step, row);
            sum = __fma_rn(left, entry<float>(box.right + k * box.right_step, column), sum);
        }
        value[0] = float(sum * entry<double>(box.row_gains, row) * entry<double>(box.column_gains, column));
        store_values(box.write + row * box.write_row + column * box.write_column, u32(box.write_type), value);
    }
}

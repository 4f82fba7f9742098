// What all kernels share: their tables, and how a thread finds its addresses. One launch runs a whole step.
//
// A copy is a number of accesses, cut into tiles. A block takes one tile, finds its copy by binary search, and turns
// the flat index of each access into two addresses. A copy that repeats has its tiles once for each pair of base
// addresses. affinec/engines/cuda/tables.py builds the tables, and defines the names in capitals on the compiler's
// command line. compile.py beside it joins the files of this folder into one source, this one first.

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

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

// Strided copies, with or without a conversion.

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

// Conversions: casts, scales and sums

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

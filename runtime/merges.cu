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

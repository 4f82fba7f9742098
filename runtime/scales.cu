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

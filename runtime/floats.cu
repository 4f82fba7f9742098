// Reads and writes every floating format. Rounding is done in integers, so that every device gives the bits of the
// host engine.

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

INLINE u32 magnitude_of(float x) { return bits_of(x) & u32(Single::nan); }

template <class Work> INLINE float rounded(Work value, u32 type) {
    float result = 0;
    with_format<float>(type, [&](auto format) { result = decode<float, decltype(format)>(encode<decltype(format)>(value)); });
    return result;
}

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

// The activations and the kernels of pairs, each with its first two derivatives. A `vec` is a SIMD
// vector on a CPU, and one number on a GPU. NaN in gives NaN out.
#pragma once
#ifdef ON_GPU
#include "scalars.cuh"
#else
#include "vectors.h"
#endif

#include "polynomials.h"

// compiler.py writes this. It defines EACH_ACTIVATION, with a name and a jet for each of its JETS.
#include "rows.h"
#define ENUMERATE(name, jet) name,
enum activation { EACH_ACTIVATION(ENUMERATE) };

// The compiler drops whatever a caller does not read.
typedef struct {
  vec value, slope, curvature;
} Jet;

#define LOG2_E ((real)1.4426950408889634)
#define HALF_PI ((real)1.5707963267948966)
#define ROOT_OF_EPSILON ((real)(BITS == 32 ? 0x1.6a09e6p-12 : 0x1p-26))

// Pi in three parts, the first two so short that their multiples are exact up to LARGEST_ANGLE.
#if BITS == 32
#define ERF_SATURATES 4
#define LARGEST_ANGLE 8192
CONSTANTS real PI_PARTS[] = {0x1.92p+1, 0x1.fb4p-11, 0x1.4442d2p-23};
#else
#define ERF_SATURATES 6
#define LARGEST_ANGLE 1048576
CONSTANTS real PI_PARTS[] = {0x1.921fb544p+1, 0x1.0b4611a6p-33, 0x1.3198a2e037073p-68};
#endif

INLINE vec magnitude(vec x) { return from_bits(bits_of(x) & ~SIGN_BIT); }
INLINE vec with_sign_of(vec x, vec y) {
  return from_bits(bits_of(magnitude(x)) | (bits_of(y) & SIGN_BIT));
}

// Every `stride`th coefficient, from the first.
INLINE vec horner_by(int stride, vec t, const real *coefficients, int count) {
  vec sum = splat(coefficients[0]);
  UNROLLED for (int i = stride; i < count; i += stride) sum = sum * t + coefficients[i];
  return sum;
}

// A long polynomial is two chains, of its odd and even powers, which the processor runs together.
INLINE vec horner(vec t, const real *coefficients, int count) {
  if (count < 10) return horner_by(1, t, coefficients, count);
  const vec first = horner_by(2, t * t, coefficients, count);
  const vec second = horner_by(2, t * t, coefficients + 1, count - 1);
  return count % 2 ? second * t + first : first * t + second;
}
#define LENGTH(array) ((int)(sizeof array / sizeof *array))
#define POLYNOMIAL(name, t) horner(t, name, LENGTH(name))

// t as a whole number, in the form that `doubled` takes, plus a fraction of at most 1/2. A t that
// may be large must be `capped` first.
typedef struct {
  vec whole, fraction;
} Split;

#if defined(__AVX512F__) && defined(__AVX512DQ__) && !defined(ON_GPU)  // an instruction each
INLINE Split split(vec t) {
  vec fraction;
  __asm__("vreduce" SUFFIX " $8, %1, %0" : "=v"(fraction) : "v"(t));
  return (Split){t - fraction, fraction};
}

INLINE vec doubled(vec x, vec whole) {
  __asm__("vscalef" SUFFIX " %2, %1, %0" : "=v"(x) : "v"(x), "v"(whole));
  return x;
}

INLINE vec capped(vec t) { return t; }
#else
INLINE Split split(vec t) {
  t = at_least(t, -BIAS);  // which gives 0
  vec rounded = t + (ROUNDER + BIAS);
  return (Split){from_bits(bits_of(rounded) << MANTISSA), t - (rounded - (ROUNDER + BIAS))};
}

INLINE vec doubled(vec x, vec whole) { return x * whole; }
INLINE vec capped(vec t) { return at_most(t, BIAS + 1); }  // which gives infinity
#endif

INLINE vec exp2_of(vec t) {
#ifdef ON_GPU
  return SCALAR(exp2)(t);
#else
  Split parts = split(t);
  return doubled(parts.fraction * POLYNOMIAL(EXP2, parts.fraction) + 1, parts.whole);
#endif
}

// 2^t - 1 for t up to 0, accurate near zero too.
INLINE vec exp2_minus_one(vec t) {
  Split parts = split(t);
  vec scale = doubled(splat(1), parts.whole);
  return scale * (parts.fraction * POLYNOMIAL(EXP2, parts.fraction)) + (scale - 1);
}

// log(1 + e), for e from -1/2 to 1.
INLINE vec log_one_plus(vec e) {
  vec s = e / (e + 2);
  return s * POLYNOMIAL(LOG, s * s);
}

// log(x), for x from the least normal number up.
INLINE vec log_of(vec x) {
  const words exponent = bits_of(x * (real)1.4142135623730951) >> MANTISSA;
  const vec near_one = from_bits(bits_of(x) - ((exponent - BIAS) << MANTISSA));
  const vec doublings = from_bits(exponent + bits_of(splat(ROUNDER))) - (ROUNDER + BIAS);
  return doublings * (1 / LOG2_E) + log_one_plus(near_one - 1) + (x - x);
}

INLINE Jet sigmoid_from_value(vec s) {
  vec slope = s - s * s;
  return (Jet){s, slope, slope * (1 - 2 * s)};
}

// 2^f = (q + f) / (q - f) for a short polynomial q, and the sigmoid divides anyway.
INLINE Jet sigmoid_jet(vec z) {
  Split parts = split(capped(z * -LOG2_E));
  vec f = parts.fraction, q = POLYNOMIAL(COTH, f * f);
  return sigmoid_from_value((q - f) / (doubled(q + f, parts.whole) + (q - f)));
}

INLINE Jet tanh_from_value(vec t) {
  vec slope = 1 - t * t;
  return (Jet){t, slope, -2 * t * slope};
}

INLINE Jet tanh_jet(vec z) {
  vec m = exp2_minus_one(magnitude(z) * (-2 * LOG2_E));
  return tanh_from_value(with_sign_of(m / (m + 2), z));
}

INLINE Jet erf_jet(vec z) {
  vec t = at_most(magnitude(z), ERF_SATURATES);
  vec slope = (real)1.1283791670955126 * exp2_of(z * z * -LOG2_E);
  return (Jet){with_sign_of(exp2_minus_one(t * POLYNOMIAL(ERFC, t)), z), slope, -2 * z * slope};
}

INLINE Jet relu_jet(vec z) {
  return (Jet){at_least(z, 0), choose(z > 0, splat(1), splat(0)), splat(0)};
}

INLINE Jet softplus_jet(vec z) {
  vec e = exp2_of(magnitude(z) * -LOG2_E), larger = 1 / (1 + e);
  return (Jet){at_least(z, 0) + log_one_plus(e), choose(z < 0, e * larger, larger),
               e * larger * larger};
}

// Only for angles up to LARGEST_ANGLE.
INLINE Jet sin_plus_cos_jet(vec z) {
  vec rounded = z * (real)0.3183098861837907 + ROUNDER, half_turns = rounded - ROUNDER, r = z;
  UNROLLED for (int i = 0; i < 3; i++) r -= half_turns * PI_PARTS[i];
  vec sine = r * POLYNOMIAL(SIN, r * r), cosine = POLYNOMIAL(COS, r * r);
  words odd = bits_of(rounded) << (BITS - 1);
  vec value = from_bits(bits_of(cosine + sine) ^ odd);
  return (Jet){value, from_bits(bits_of(cosine - sine) ^ odd), -value};
}

// The slope has a floor under its root: it is infinite where two neurons are parallel.
INLINE Jet arcsine_jet(vec z) {
  vec x = at_most(magnitude(z), 1), cosine = square_root((1 - x) * (1 + x));
  // Past 30 degrees, take half the angle from the other axis. The root is no part of the long chain.
  mask steep = x > (real)0.5;
  vec t = choose(steep, (1 - x) / 2, x * x), ratio = POLYNOMIAL(ARCSIN, t);
  vec angle = choose(steep, HALF_PI - square_root(4 * t) * ratio, x * ratio);
  vec slope = 1 / at_least(cosine, ROOT_OF_EPSILON);
  return (Jet){with_sign_of(angle, z), slope,
               choose(cosine < ROOT_OF_EPSILON, splat(0), z * slope * slope * slope)};
}

// The arc-cosine kernel of degree one (Cho & Saul, 2009), times pi, at the cosine of the angle.
INLINE Jet arc_cosine_jet(vec z) {
  Jet arcsine = arcsine_jet(z);
  vec x = at_most(magnitude(z), 1), slope = HALF_PI + arcsine.value;
  return (Jet){square_root((1 - x) * (1 + x)) + z * slope, slope, arcsine.slope};
}

INLINE Jet exponential_jet(vec z) {
  vec value = exp2_of(capped(z * LOG2_E));
  return (Jet){value, value, value};
}

// The kernels of pairs are functions of s, the squared distance in bandwidths. Those with a kink or
// a pole at 0 exert no force there.
INLINE Jet gaussian_jet(vec s) {
  vec value = exp2_of(s * (-LOG2_E / 2));
  return (Jet){value, value / -2, value / 4};
}

INLINE vec inverse_or_zero(vec x) { return choose(x == 0, x, 1 / x); }

INLINE Jet laplace_jet(vec s) {
  vec r = square_root(s), inverse = inverse_or_zero(r), value = exp2_of(r * -LOG2_E);
  vec slope = value * inverse / -2;
  return (Jet){value, slope, slope * inverse * (1 + inverse) / -2};
}

INLINE Jet distance_jet(vec s) {
  vec r = square_root(s), inverse = inverse_or_zero(r);
  return (Jet){-r, inverse / -2, inverse * inverse * inverse / 4};
}

INLINE Jet logarithm_jet(vec s) {
  vec inverse = inverse_or_zero(s);
  return (Jet){choose(s == 0, s, log_of(s) / -2), inverse / -2, inverse * inverse / 2};
}

// z f(z), from the jet of f.
INLINE Jet times_z(vec z, Jet f) {
  return (Jet){z * f.value, f.value + z * f.slope, 2 * f.slope + z * f.curvature};
}

// (1 + f(rate z)) / 2, from the jet of an odd f at rate z.
INLINE Jet unit_step(real rate, Jet f) {
  return (Jet){(1 + f.value) / 2, rate / 2 * f.slope, rate * rate / 2 * f.curvature};
}

// A library is built for one ACTIVATION. A test makes it a variable, and the jet a real call.
#ifndef ACTIVATION
#define ACTIVATION SIGMOID
#endif
#ifndef JET_LINKAGE
#define JET_LINKAGE INLINE
#endif
#define JET_CASE(name, jet) \
  case name: return jet;
JET_LINKAGE Jet chosen_jet(vec z) {
  switch (ACTIVATION) { EACH_ACTIVATION(JET_CASE) }
  __builtin_unreachable();
}

// Moves the angles beyond LARGEST_ANGLE into [-pi, pi]. The C library reduces them exactly.
INLINE void reduce_large_angles(vec *angles, int64_t count) {
  mask large = {0};
  for (int64_t i = 0; i < count; i++) large |= magnitude(angles[i]) > LARGEST_ANGLE;
  if (!any_lane(large)) return;
  for (real *z = (real *)angles; z < (real *)(angles + count); z++)
    if (SCALAR(fabs)(*z) > LARGEST_ANGLE) *z = SCALAR(atan2)(SCALAR(sin)(*z), SCALAR(cos)(*z));
}

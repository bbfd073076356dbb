// One row times weights that are `(code + shift) * scale`. Only the codes are multiplied, and the rest is applied
// to the sums of each chunk. vector/affine.py finds the functions that make such weights.
#pragma once
#include "deferred.h"

namespace pto {

constexpr int CHUNK_BYTES = REGISTER_BYTES / 4;  // of codes, with one shift and one scale
constexpr int LINES_AT_ONCE = Source::STREAMS;
constexpr int BYTES_AHEAD = 256;  // from L2 to L1. The processor does not follow runs as short as these

template <class T> INLINE Floats repeat_number(const char* from) {
  if constexpr (same<T, float>) return splat(read<float>(from));
  else if constexpr (sizeof(T) == 2) return decode<T>((Words)(read<u16>(from) + Vector<u16, 2 * LANES>{}));
  else return __builtin_convertvector(decode<T>((Words)(read<u8>(from) + Vector<u8, 4 * LANES>{})), Floats);
}

// A kind of codes takes a chunk in `STEPS` vectors. `arrange` puts a chunk of the row in their `ORDER`.
template <class T> struct ByteCodes {
  static constexpr int ORDER = 1, PER_BYTE = 1, STEPS = CHUNK_BYTES / LANES;
  static constexpr float GAIN = 1;

  static INLINE Floats codes(const char* chunk, int step) {
    const auto numbers = from_packed_bytes<T>(read<Vector<u8>>(chunk + step * LANES));
    if constexpr (is_float<T>) return numbers;
    else return __builtin_convertvector((Ints)numbers, Floats);
  }
  static INLINE void arrange(Floats*, const float*) {}
};

// A step masks one nibble of each word and leaves it in place, so the row makes up for its power of 16.
// `LOW` is 1 if the low nibble of a byte is the second weight.
template <int LOW> struct NibbleCodes {
  static constexpr int ORDER = 2 + LOW, PER_BYTE = 2, STEPS = 2 * CHUNK_BYTES / LANES;
  static constexpr float GAIN = 0x1p24f;  // of the sums. Scaling the row down instead could lose its last bits

  static INLINE Floats codes(const char* chunk, int step) {
    const Words words = read<Words>(chunk + step / 8 * VECTOR_BYTES);
    return __builtin_convertvector((Ints)(step % 8 == 7 ? words >> 28 : words & 15u << step % 8 * 4), Floats);
  }
  static INLINE void arrange(Floats* to, const float* row) {
    NO_UNROLL for (int first = 0; first < STEPS; first += 8) {
      Floats parts[8], sorted[8];
      UNROLL for (int i = 0; i < 8; i++) parts[i] = read<Floats>(row + (first + i) * LANES);
      if constexpr (LANES == 8) {
        transpose((Floats(&)[LANES])parts);
      } else {
        UNROLL for (int round = 0; round < 3; round++) {
          UNROLL for (int i = 0; i < 4; i++) {
            sorted[i] = SHUFFLE(parts[2 * i], parts[2 * i + 1], EVEN_LANE);
            sorted[i + 4] = SHUFFLE(parts[2 * i], parts[2 * i + 1], ODD_LANE);
          }
          UNROLL for (int i = 0; i < 8; i++) parts[i] = sorted[i];
        }
      }
      UNROLL for (int i = 0; i < 8; i++) to[first + i] = parts[i ^ LOW] * (GAIN / (1 << i % 7 * 4));
    }
  }
};

// `shift` and `scale` are functions of the line and the chunk, or null. Returns false if a sum is not finite,
// since that of the weights themselves may be.
template <class Codes, int ROW_BYTES, class Shift, class Scale>
NOINLINE bool dot_codes(const DotRequest& request, const SourceWindow<ROW_BYTES, CHUNK_BYTES>& window, Shift shift,
                        Scale scale) {
  constexpr bool SHIFTS = !same<Shift, decltype(nullptr)>, SCALES = !same<Scale, decltype(nullptr)>;
  constexpr int STEPS = Codes::STEPS;
  const Source source = window.source;
  const int lines = request.lines, chunks = request.length / (STEPS * LANES);
  if (chunks * CHUNK_BYTES > source.row_bytes || lines > source.rows) return false;

  // The same row meets many tiles, so what is worked out from it is kept.
  Floats *row_sums = (Floats*)request.notes + 1, *arranged = row_sums + chunks;
  if (constexpr Word KIND = 2 * Codes::ORDER + SHIFTS; *request.notes != KIND) {
    *request.notes = KIND;
    for (int chunk = 0; chunk < chunks; chunk++) {
      const float* part = request.row + chunk * STEPS * LANES;
      if constexpr (Codes::PER_BYTE > 1) Codes::arrange(arranged + chunk * STEPS, part);
      if constexpr (SHIFTS) {
        Floats sum = {};
        UNROLL for (int step = 0; step < STEPS; step++) sum += read<Floats>(part + step * LANES);
        row_sums[chunk] = sum * Codes::GAIN;
      }
    }
  }
  const float* row = Codes::PER_BYTE > 1 ? (const float*)arranged : request.row;

  bool is_finite = true;
  for (int first = 0; first < lines; first += LINES_AT_ONCE) {
    i64 line[LINES_AT_ONCE];  // the last stands in for any that are missing
    UNROLL for (int i = 0; i < LINES_AT_ONCE; i++) line[i] = min(first + i, lines - 1);
    Floats totals[LINES_AT_ONCE] = {};
    NO_UNROLL for (i64 chunk = 0; chunk < chunks; chunk++) {
      Floats sums[LINES_AT_ONCE];
      // Near a line's end, the start of the next four comes next.
      const i64 ahead = chunk * CHUNK_BYTES + BYTES_AHEAD, length = chunks * CHUNK_BYTES;
      const i64 near = ahead < length ? ahead : ahead - length + LINES_AT_ONCE * source.pitch;
      UNROLL for (int i = 0; i < LINES_AT_ONCE; i++) {
        prefetch_l2((const void*)source.ahead_of(first), i * source.stream_gap + chunk * CHUNK_BYTES);
        prefetch_l1(source.data + line[i] * source.pitch, near);
      }
      _Pragma("GCC unroll 32") for (int step = 0; step < STEPS; step++) {
        const Floats x = read<Floats>(row + (chunk * STEPS + step) * LANES);
        UNROLL for (int i = 0; i < LINES_AT_ONCE; i++) {
          const Floats codes = Codes::codes(source.data + line[i] * source.pitch + chunk * CHUNK_BYTES, step);
          sums[i] = step ? sums[i] + codes * x : codes * x;
        }
        end_group();
      }
      UNROLL for (int i = 0; i < LINES_AT_ONCE; i++) {
        if constexpr (SHIFTS) sums[i] += shift(line[i], chunk) * row_sums[chunk];
        if constexpr (SCALES) totals[i] += scale(line[i], chunk) * sums[i];
        else totals[i] += sums[i];
      }
    }
    const Floats four = sum_each(totals[0], totals[1], totals[2], totals[3]) * (1 / Codes::GAIN);
    UNROLL for (int i = 0; i < LINES_AT_ONCE; i++)
      request.sums[line[i]] = four[i], is_finite &= __builtin_isfinite(four[i]);
  }
  return is_finite;
}

}  // namespace pto

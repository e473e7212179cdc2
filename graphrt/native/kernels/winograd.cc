#include "kernels/winograd.h"

#include "base/threads.h"
#include "kernels/finishing.h"
#include "kernels/panels.h"

namespace graphrt {
namespace {

// Few weights gain more from the larger tiles of float32, whose transforms are cheaper.
Format format_of_points(const Filter& filter) {
  const bool is_large = filter.inputs % 2 == 0 && filter.inputs * filter.outputs >= 128 * 128;
  return filter.format == Format::kPairs && is_large ? Format::kPairs : Format::kFloat32;
}

// `visit(down, along)` with the forms that suit the window, if any do.
template <class Visit>
void with_forms(const Window& window, Format format, Visit visit) {
  const auto attempt = [&]<class Down, class Along>(Down down, Along along) {
    if (WinogradTiles<Down, Along>::suits(window)) visit(down, along);
  };
  if (rounds(format)) return attempt(RoundedTaps(), RoundedTaps());
  attempt(ThreeTaps(), ThreeTaps()), attempt(StridedTaps(), StridedTaps());
  attempt(OneTap(), ThreeTaps()), attempt(OneTap(), StridedTaps());
}

// Each point's weights lie `pitch` after the last one's. The first input of a pair waits for the second.
template <class Down, class Along>
void transform_panel(const Panels taps, Index column, const Panels first_point, Index pitch) {
  constexpr bool kRounds = WinogradTiles<Down, Along>::kRounds;
  const Index inputs = first_point.depth;
  for (Index input = 0; input < inputs; input += 1 + kRounds) {
    for (Index lane = 0; lane < taps.width_at(column); lane += kLanes) {
      float* const to = first_point.at(input, column) + lane;
      Vec waiting[Down::kPoints][Along::kPoints];
      const auto transform_input = [&](Index own, auto put) ALWAYS {
        const auto get = [&](int i, int j)
                             ALWAYS { return vector_at(taps, (i * Along::kTaps + j) * inputs + own, column, lane); };
        transform<Down::kTaps, Along::kTaps, Along::from_taps, Down::from_taps>(get, put);
      };
      if (kRounds) transform_input(input, [&](Index i, Index j, Vec v) ALWAYS { waiting[i][j] = v; });
      transform_input(input + kRounds, [&](Index i, Index j, Vec v) ALWAYS {
        store(to + (i * Along::kPoints + j) * pitch, kRounds ? BFloatDot::interleave(waiting[i][j], v) : v);
      });
    }
  }
}

// Where a tile's outputs go.
struct Outputs {
  float* y;
  Index channels, width, rows, columns;
  const float* bias;
  Finish finish;
};

template <class Down, class Along>
void transform_output(const float* from, Index pitch, const Outputs to) {
  for_channels(to.channels, [=](Index channel) ALWAYS {
    const Vec offset = to.bias ? load(to.bias + channel) : Vec{};
    Vecs<Along::kPoints> half[Down::kOutputs];
    for (int j = 0; j < Along::kPoints; j++) {
      Vecs<Down::kPoints> column;
      UNROLL
      for (int i = 0; i < Down::kPoints; i++) column[i] = load(from + (i * Along::kPoints + j) * pitch + channel);
      const auto values = Down::to_outputs(column);
      UNROLL
      for (int i = 0; i < Down::kOutputs; i++) half[i][j] = values[i];
    }
    for (Index i = 0; i < to.rows; i++) {
      const auto values = Along::to_outputs(half[i]);
      Vec sums[1][Along::kOutputs];
      UNROLL
      for (int j = 0; j < Along::kOutputs; j++) sums[0][j] = values[j] + offset;
      finish_pixels(sums, to.finish.from(i * to.width), to.columns, channel, kLanes, to.y + i * to.width * to.channels,
                    to.channels);
    }
  });
}

// The tiles from `first` on, which lie side by side, with the epilogue.
template <class Down, class Along>
void finish_tiles(const WinogradTiles<Down, Along>& tiles, Index first, Index count, const float* from, Index pitch,
                  Index channels, const float* bias, const Epilogue& epilogue, float* y) {
  const auto [sample, top, left, rows, _] = tiles.place(first);
  const Index width = tiles.window[2].count, pixel = (sample * tiles.window[1].count + top) * width + left;
  const Index columns = std::min(count * Along::kOutputs, width - left);
  const Finish finish = epilogue.finish_at(pixel, 0);
  for (Index at = 0; at < columns; at += Along::kOutputs, from += channels) {
    const Index some = std::min<Index>(Along::kOutputs, columns - at);
    transform_output<Down, Along>(from, pitch,
                                  {y + (pixel + at) * channels, channels, width, rows, some, bias, finish.from(at)});
  }
  for (Index row = 0; row < rows; row++) {
    epilogue.apply(y, channels, pixel + row * width, columns, 0, channels, finish.steps());
  }
}

// Each block of tiles reads all the weights. A thread takes whole blocks, if there are enough of a size that pays for
// that. Otherwise the threads share each one, and its weights.
struct Blocks {
  Index tiles;
  bool is_shared;
};

Blocks blocks_for(Index tiles, Index weights) {
  const Index least = weights <= 64 * 64 ? 24 : 36, threads = thread_count();
  const bool is_shared = tiles < threads * least;
  const Index wanted = is_shared ? 66 : std::clamp<Index>(tiles / (8 * threads), least, 48);
  return {round_up(ceil_div(tiles, ceil_div(tiles, wanted)), kTileRows), is_shared};
}

}  // namespace

WinogradFilter::WinogradFilter(const Filter& filter, const Window& window)
    : inputs_(filter.inputs), outputs_(filter.outputs), format_(format_of_points(filter)) {
  with_forms(window, format_, [&]<class Down, class Along>(Down, Along) {
    buffer_ = Buffer(Down::kPoints * Along::kPoints * odd_pitch(Panels::size(inputs_, outputs_, format_)));
    parallel_for(ceil_div(outputs_, kPanel), 20.0 * inputs_ * outputs_, [&](Index panel) {
      transform_panel<Down, Along>(filter.group(0), panel * kPanel, point(0), point(1).data - point(0).data);
    });
  });
}

// The transforms need enough channels to pay, and the larger weights enough tiles. Only the forms for 3x3 without a
// stride save more than a dot product of pairs does.
bool WinogradFilter::pays(const Filter& filter, const Window& window, Index batch, bool once) {
  bool pays = false;
  const Index weights = filter.inputs * filter.outputs, channels = std::min(filter.inputs, filter.outputs);
  with_forms(window, format_of_points(filter), [&]<class Down, class Along>(Down, Along) {
    const WinogradTiles<Down, Along> tiles(window, batch);
    if (filter.groups > 1 || filter.is_padded || window[1].count < Down::kOutputs || window[2].count < Along::kOutputs)
      return;
    if (tiles.kRounds) {
      pays = channels >= 64 && tiles.count >= (once ? 192 : 24);
    } else if (std::is_same_v<Down, ThreeTaps>) {
      pays = filter.format != Format::kTiles && channels >= 16 && tiles.count >= (weights <= 256 * 256 ? 12 : 96);
    } else if (std::is_same_v<Down, StridedTaps>) {
      pays = !rounds(filter.format) && channels >= 64 && weights <= 128 * 128 && tiles.count >= 40;
    } else {
      pays = !rounds(filter.format) && channels >= 64 && tiles.count >= 96;
    }
  });
  return pays;
}

void WinogradFilter::convolve(Images x, const Window& window, const float* bias, const Epilogue& epilogue,
                              float* y) const {
  with_forms(window, format_, [&]<class Down, class Along>(Down, Along) {
    const WinogradTiles<Down, Along> tiles(window, x[0].batch);
    const Index points = tiles.kPoints, total = tiles.count;
    const Blocks blocks = blocks_for(total, inputs_ * outputs_);
    const Index block = blocks.tiles, words = inputs_ >> tiles.kRounds;
    const double per_tile = 1.0 * words * outputs_ / (2 * kLanes), per_channel = points / 3.0;
    const auto convolve_block = [&](Index first, Index count) {
      const Index in_pitch = odd_pitch(count * words), out_pitch = odd_pitch(count * outputs_);
      thread_local Scratch<float> room;
      float *in = room.reserve(points * (in_pitch + out_pitch)), *out = in + points * in_pitch;

      parallel_for(count, per_channel * count * inputs_, [&](Index i) {
        const auto place = tiles.place(first + i);
        for (float* to = in + i * words; const Image& part : x) {
          tiles.transform_input(part, place, to, in_pitch), to += part.channels >> tiles.kRounds;
        }
      });
      parallel_for(points, points * count * per_tile, [&](Index p) {
        const FlushSubnormals flush;
        multiply(EvenRows(in + p * in_pitch, words, count, words, tiles.kRounds), point(p), 0, outputs_,
                 {out + p * out_pitch, outputs_});
      });
      parallel_ranges(count, per_channel * outputs_, [&](Index i, Index last) {
        for (Index some; i < last; i += some) {
          some = std::min(last - i, tiles.across - (first + i) % tiles.across);
          finish_tiles(tiles, first + i, some, out + i * outputs_, out_pitch, outputs_, bias, epilogue, y);
        }
      });
    };
    share_out(ceil_div(total, kTileRows), blocks.is_shared ? 0 : points * total * per_tile, [&](Claims& claims) {
      while (const Range rows = claims.take(block / kTileRows, 2)) {
        convolve_block(rows.first * kTileRows, std::min(total, rows.last * kTileRows) - rows.first * kTileRows);
      }
    });
  });
}

}  // namespace graphrt

// Paints a batch of views, one thread for each pixel. It does what `geometry.compose` has PIL do in three passes:
// an antialiased resize of each picture, a bilinear warp of that, and a paste into the tile's window.

// The columns of the two tables that painting.py makes.
struct Tile {
  int first_pixel, stride, width, height;  // the picture, in `pictures`
  int resized_width, resized_height;
  int left, top, right, bottom;  // its window, which is empty if there is no such tile
};

struct Inverse {
  float x[3], y[3];  // from a place in the window to one in the resized picture
};

// The pixels that one resized pixel averages along one axis, under a triangle.
struct Footprint {
  int first, end;
  float centre, slope;

  __device__ Footprint(int resized, int resized_length, int length) {
    const float scale = (float)length / resized_length, reach = fmaxf(scale, 1.0f);
    centre = (min(max(resized, 0), resized_length - 1) + 0.5f) * scale;
    slope = 1 / reach;
    first = max((int)(centre - reach + 0.5f), 0);
    end = min((int)(centre + reach + 0.5f), length);
  }

  __device__ float weight(int pixel) const { return fmaxf(1 - fabsf(pixel + 0.5f - centre) * slope, 0.0f); }
};

__device__ inline void add_resized(const unsigned char* picture, const Tile& tile, int x, int y, float share,
                                   float* colour) {
  const Footprint across(x, tile.resized_width, tile.width), down(y, tile.resized_height, tile.height);
  float sum[3] = {0, 0, 0}, weights = 0;
  for (int row = down.first; row < down.end; row++)
    for (int column = across.first; column < across.end; column++) {
      const unsigned char* pixel = picture + 3 * ((size_t)row * tile.stride + column);
      const float weight = down.weight(row) * across.weight(column);
      for (int channel = 0; channel < 3; channel++) sum[channel] += weight * pixel[channel];
      weights += weight;
    }
  for (int channel = 0; channel < 3; channel++) colour[channel] += share * rintf(sum[channel] / weights);
}

// pictures [pixels, 3], tiles and inverses [B, tiles_per_view] -> views [B, height, width, 3], which arrive as zeros.
extern "C" __global__ __launch_bounds__(256) void paint(const unsigned char* pictures, const Tile* tiles,
                                                        const Inverse* inverses, unsigned char* views, int pixels,
                                                        int height, int width, int tiles_per_view, int fill_red,
                                                        int fill_green, int fill_blue) {
  const unsigned place = blockIdx.x * blockDim.x + threadIdx.x;
  if (place >= (unsigned)pixels) return;
  const int column = place % width, row = place / width % height, view = place / width / height;
  for (int index = view * tiles_per_view; index < (view + 1) * tiles_per_view; index++) {
    const Tile tile = tiles[index];
    if (column < tile.left || column >= tile.right || row < tile.top || row >= tile.bottom) continue;
    const unsigned char* picture = pictures + 3 * (size_t)tile.first_pixel;
    const Inverse inverse = inverses[index];
    const float window_x = column - tile.left + 0.5f, window_y = row - tile.top + 0.5f;
    const float x = inverse.x[0] * window_x + inverse.x[1] * window_y + inverse.x[2];
    const float y = inverse.y[0] * window_x + inverse.y[1] * window_y + inverse.y[2];
    float colour[3] = {(float)fill_red, (float)fill_green, (float)fill_blue};
    if (x >= 0 && x < tile.resized_width && y >= 0 && y < tile.resized_height) {
      const float left = floorf(x - 0.5f), top = floorf(y - 0.5f);
      const float past_left = x - 0.5f - left, past_top = y - 0.5f - top;
      colour[0] = colour[1] = colour[2] = 0.001f;  // PIL rounds down, and shares may add up to a hair under 1
      for (int corner = 0; corner < 4; corner++) {
        const int right = corner % 2, below = corner / 2;
        const float share = (right ? past_left : 1 - past_left) * (below ? past_top : 1 - past_top);
        if (share > 0) add_resized(picture, tile, (int)left + right, (int)top + below, share, colour);
      }
    }
    for (int channel = 0; channel < 3; channel++) views[3 * (size_t)place + channel] = (unsigned char)colour[channel];
  }
}

// Loads the images of a step before they are displayed, and prefetches the steps around it.

const PREFETCH_OFFSETS = [1, -1, ...Array.from({ length: 23 }, (_, i) => i + 2), -2, -3];
const MAX_PENDING_IMAGES = 5;  // a browser has six connections, and one stays free for labels and for seeking
const MAX_CACHED_STEPS = 300;

const cache = new Map();
let pendingCount = 0, prefetchNext = () => {};

/** Return a promise of the decoded images of `step` in the episode at `index`, one for each of `cameras`. */
export function loadImages(cameras, index, step) {
  const key = `${index}/${step}`;
  if (!cache.has(key)) {
    const images = cameras.map((alt, camera) => Object.assign(new Image(), { alt, src: `frame/${index}/${camera}/${step}` }));
    pendingCount += images.length;
    const promise = Promise.all(images.map(image => image.decode())).finally(() => pendingCount -= images.length).then(() => images);
    promise.then(() => prefetchNext(), () => cache.delete(key));
    cache.set(key, promise);
    if (cache.size > MAX_CACHED_STEPS) cache.delete(cache.keys().next().value);
  }
  return cache.get(key);
}

/** Load the steps around `step` of an episode with `frameCount` frames. It replaces the previous prefetch. */
export function prefetchImages(cameras, index, step, frameCount) {
  const steps = PREFETCH_OFFSETS.map(offset => step + offset).filter(t => t >= 0 && t < frameCount);
  prefetchNext = () => {
    while (steps.length && pendingCount < MAX_PENDING_IMAGES) loadImages(cameras, index, steps.shift());
  };
  prefetchNext();
}

// Videos that follow the selected step. They are never played by the browser, so they cannot drift from the charts.
class VideoPanel {
  constructor(filterName, timeline) {
    Object.assign(this, { timeline, title: filterName === "none" ? "unfiltered" : filterName, step: 0 });
    this.caption = createElement("figcaption");
    this.video = Object.assign(createElement("video"), { muted: true, playsInline: true, preload: "auto" });
    this.video.onloadedmetadata = this.video.onseeked = () => this.seekFrame();
    this.video.onerror = () => this.video.replaceWith(createElement("p", {}, "This browser cannot decode H.264."));
    this.video.src = URL.createObjectURL(new Blob([decodeBase64(timeline.video)], { type: "video/mp4" }));
    this.element = createElement("figure", {}, this.caption, this.video);
  }

  showStep(step) {
    const { stepCount, firstFailure, outcome } = this.timeline, showsOutcome = step >= (firstFailure ?? stepCount);
    this.step = Math.min(step, stepCount);
    this.caption.textContent = (this.timeline.isShadow ? "recorded" : this.title) + (showsOutcome ? `: ${outcome}` : "");
    this.caption.className = showsOutcome ? outcome : "";
    this.seekFrame();
  }

  /** A seek in progress is not interrupted, because a fast drag would otherwise show no frame. */
  seekFrame() {
    if (!this.video.readyState || this.video.seeking || this.requestedStep === this.step) return;
    this.requestedStep = this.step;
    this.video.currentTime = (this.step + 0.5) / data.videoFrameRate;
  }

  releaseVideo() {
    this.video.onerror = null;
    URL.revokeObjectURL(this.video.src);
    this.video.removeAttribute("src");
    this.video.load();
  }
}

let videoPanels = [];

/** Show the videos of one episode's `timelines` under `filterName` and unfiltered. */
function showVideos(timelines, filterName) {
  videoPanels.forEach(panel => panel.releaseVideo());
  videoPanels = [...new Set(["none", filterName])].filter(name => timelines[name]?.video).map(name => new VideoPanel(name, timelines[name]));
  const note = filterName === "log" ? "" : createElement("p", {}, "The page has no video of this episode. The setting report.video_megabytes limits the videos.");
  getElement("videos").replaceChildren(...(videoPanels.length ? videoPanels.map(panel => panel.element) : [note]));
}

"""Recover a spectrum from blurred photon counts, with its uncertainty.

Three detectors of unknown gain count photons at scattered channels, and the counts are simulated. The model's
log-density calls a densor kernel, and NUTS draws from the posterior of the spectrum and the gains.
"""

import jax
import jax.numpy as jnp
import numpy as np
from _shared import options, save
from jax.scipy.stats import norm
from matplotlib.figure import Figure

import densor as dn

# This kernel blurs the spectrum in the log domain, and then looks up the channel and the gain of each measurement.
log_rates = dn.define("""
def log_rates(float(X) log_signal, float(K) log_blur, float(G) log_gain, int(N) channel, int(N) detector) -> (out) {
    blurred(x) logsumexp=! log_signal(p) + log_blur(X - 1 + x - p)
    out(n) = blurred(channel(n)) + log_gain(detector(n))
}""")


def log_prob(p, log_blur, channel, detector, counts):
    """Return the log-posterior, up to a constant. The prior of the log-spectrum is a random walk."""
    log_rate = log_rates(p["log_signal"], log_blur, p["log_gain"], channel, detector)
    smoothness = norm.logpdf(jnp.diff(p["log_signal"]), 0, 4 / len(p["log_signal"]) ** 0.5).sum()
    prior = smoothness + norm.logpdf(p["log_gain"], 0, 0.2).sum()
    return prior + jnp.sum(counts * log_rate - jnp.exp(log_rate))  # The counts have Poisson distributions.


def simulate(size):
    """Return the true parameters and the simulated data. The blur merges the first two of the spectrum's lines."""
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, size)
    lines = sum(height * np.exp(-(((x - at) / 0.04) ** 2)) for at, height in ((0.25, 300), (0.39, 200), (0.75, 80)))
    truth = {"log_signal": np.log(10 + lines), "log_gain": np.array([-0.2, 0.0, 0.2])}
    log_blur = jax.nn.log_softmax(-0.5 * (np.arange(1 - size, size) / (0.06 * size)) ** 2)
    channel, detector = rng.integers(size, size=600), rng.integers(3, size=600)
    counts = rng.poisson(np.exp(log_rates(**truth, log_blur=log_blur, channel=channel, detector=detector)))
    return truth, (log_blur, channel, detector, counts)


def draw(truth, data, result):
    _, channel, detector, counts = data
    figure = Figure(figsize=(13, 4), layout="constrained")
    seen, spectrum, chains = figure.subplots(1, 3)
    for n in range(3):
        seen.plot(channel[detector == n], counts[detector == n], ".", markersize=4, label=f"detector {n}")
    low, middle, high = np.exp(np.quantile(result.draws["log_signal"], (0.05, 0.5, 0.95), axis=(0, 1)))
    spectrum.fill_between(range(len(low)), low, high, alpha=0.3, label="90% of the posterior")
    spectrum.plot(middle, label="its median")
    spectrum.plot(np.exp(truth["log_signal"]), "k--", label="the truth")
    for ax, title in (seen, "the counts"), (spectrum, "the spectrum"):
        ax.set(title=title, xlabel="channel", ylabel="photons")
        ax.legend()
    dn.plot.chains(result, f"log_signal[{middle.argmax()}]", ax=chains)
    return figure


def main(small):
    truth, data = simulate(32 if small else 128)
    init = jax.tree.map(np.zeros_like, truth)
    # Neighbouring bright channels trade off along curved ridges of the posterior, which need small steps.
    adaptation = dn.mcmc.WindowAdaptation(target_accept=0.95)
    result = dn.mcmc.sample(log_prob, init, key=jax.random.key(0), args=data, adaptation=adaptation)
    print(result)
    for gain, true in zip(np.reshape(result.draws["log_gain"], (-1, 3)).T, truth["log_gain"], strict=True):
        print(f"A log-gain of {true:4.1f} is found as {gain.mean():5.2f} ± {gain.std():.2f}.")
    save(draw(truth, data, result), "build/deconvolution.png")
    return truth, data, result


if __name__ == "__main__":
    main(**options())

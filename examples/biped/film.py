"""An animated GIF of the robot beside its reference."""

import math

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image

from . import robot

MOST_CLIPS, MOST_SECONDS, COLUMNS = 6, 6, 3
EVERY, MILLISECONDS = 2, 70  # From one picture to the next. A GIF counts in hundredths of a second.
GAP = 0.8  # Metres from the reference to the robot.
GREY, BLUE, RED = "#8c8c8c", "#1f6fb4", "#d62728"
PALE = 0.45


def printable(name):
    return "".join(letter if letter.isprintable() else "?" for letter in name)


class Stick:
    """A robot in lines: the far leg, paler, then the near leg and the torso."""

    def __init__(self, axes):
        style = {"linewidth": 3, "solid_capstyle": "round"}
        self.lines = [axes.plot([], [], alpha=alpha, **style)[0] for alpha in (PALE, 1)]
        self.lines += axes.plot([], [], marker="o", markevery=[1], markersize=12, **style)

    def show(self, pose, shift, colour):
        hip = pose[:2] + torch.tensor([shift, 0])
        left, right = hip + robot.legs(pose)[:, [0, 1, 2, 3, 1]]  # Round the foot, and back to the ankle.
        head = hip + robot.TORSO * torch.stack([pose[2].sin(), pose[2].cos()])
        for line, points in zip(self.lines, (left, right, head), strict=True):
            line.set(data=torch.vstack([hip, points]).T.numpy(), color=colour)


class Panel:
    """A clip's first try, from a camera that moves with the reference."""

    def __init__(self, axes, name, trial):
        axes.set(xlim=(-0.55, GAP + 0.55), ylim=(-0.2, 1.35), aspect="equal")
        axes.set_axis_off()
        title = printable(name if len(name) <= 24 else f"{name[:10]}...{name[-11:]}")
        axes.set_title(title, y=0.95, fontsize=11, parse_math=False)  # A name with $ in it is no formula.
        axes.axhline(-0.015, color="black", linewidth=1)
        axes.text(0, -0.19, "reference", color=GREY, ha="center")
        axes.text(GAP, -0.19, "robot", color=BLUE, ha="center")
        (self.marks,) = axes.plot([], [], "k|", markersize=4)
        self.trial, self.reference, self.robot = trial, Stick(axes), Stick(axes)

    def show(self, frame):
        goal, poses, fallen = self.trial
        frame = min(frame, len(goal) - 1)
        camera = goal[frame, 0].item()
        self.marks.set_data([0.4 * i - camera % 0.4 for i in range(-1, 5)], [-0.04] * 6)
        self.reference.show(goal[frame], -camera, GREY)
        self.robot.show(poses[0, frame], GAP - camera, RED if fallen[0, frame] else BLUE)


def palette():
    """A few tints of each ink. Colours chosen picture by picture would make the file several times larger."""
    inks = np.array([to_rgb(colour) for colour in ("black", GREY, BLUE, RED)])
    tints = np.concatenate([1 - share * (1 - inks) for share in (0, PALE, 1)])
    image = Image.new("P", (1, 1))
    image.putpalette((255 * tints).astype(np.uint8).tobytes())
    return image


def save(file, names, trials):
    trials = trials[:MOST_CLIPS]
    columns, rows = min(len(trials), COLUMNS), math.ceil(len(trials) / COLUMNS)
    figure = Figure(figsize=(2.8 * columns, 2.6 * rows), dpi=80)
    grid = figure.add_gridspec(rows, columns, left=0.02, right=0.98, bottom=0.02, top=1 - 0.08 / rows)
    panels = [Panel(figure.add_subplot(grid[i]), names[i], trial) for i, trial in enumerate(trials)]
    canvas, colours, pictures = FigureCanvasAgg(figure), palette(), []
    for frame in range(0, min(max(len(trial.goal) for trial in trials), MOST_SECONDS * robot.FPS), EVERY):
        for panel in panels:
            panel.show(frame)
        canvas.draw()
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        pictures.append(picture.quantize(palette=colours, dither=Image.Dither.NONE))
    pictures[0].save(file, save_all=True, append_images=pictures[1:], duration=MILLISECONDS, loop=0)

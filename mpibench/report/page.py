"""One HTML file that needs no network: figures are inline SVG."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import matplotlib.figure
import numpy as np
from markupsafe import Markup
from matplotlib.rcsetup import cycler
from PIL import Image

from mpibench import __version__
from mpibench.report.content import Figure, Section

# Okabe and Ito's colour-blind safe palette; markers tell the lines apart in grey print.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]
_STYLE: dict[Any, object] = {
    "axes.prop_cycle": cycler(color=_COLOURS, marker=list("os^Dv>")),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "font.size": 10,
    "legend.frameon": False,
    "text.parse_math": False,  # a $ in a user's name is a dollar
    "text.usetex": False,
    "svg.fonttype": "none",
}


def render_page(sections: Sequence[Section], skipped: Sequence[str]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"svg": _svg, "png": _contact_sheet}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(sections=sections, skipped=skipped, version=__version__)


def _svg(figure: Figure) -> Markup:
    output = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        canvas = matplotlib.figure.Figure(figsize=(9.5, 3.9), layout="constrained")
        figure.draw(canvas)
        canvas.savefig(output, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = output.getvalue()
    return Markup(document[document.index("<svg") :])


def _contact_sheet(images: np.ndarray) -> str:
    count, height, width, channels = images.shape
    rows = math.ceil(count / 16)
    padded = np.pad(images, [(0, 16 * rows - count), (0, 0), (0, 0), (0, 0)])
    sheet = (
        padded.reshape(rows, 16, height, width, channels)
        .swapaxes(1, 2)
        .reshape(rows * height, 16 * width, -1)
    )
    output = io.BytesIO()
    Image.fromarray(sheet if channels == 3 else sheet[..., 0]).save(output, "PNG")
    return f"data:image/png;base64,{base64.b64encode(output.getvalue()).decode()}"

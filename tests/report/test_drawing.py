"""What a chart's SVG shows."""

from makelm.report.plots.charts import Line, LineChart
from makelm.report.plots.drawing import draw


def test_only_a_curve_of_one_point_gets_a_marker(tmp_path):
    def num_markers(line):
        chart = LineChart("training loss", "step", "loss", {"bert": [line]})
        svg = draw(chart, "bert", tmp_path / "plot.pdf").decode()
        return sum("<use" in row and "fill: #0072b2" in row for row in svg.splitlines())

    assert num_markers(Line([1], [7.0])) == 1
    assert num_markers(Line([1, 2], [7.0, 6.0])) == 0

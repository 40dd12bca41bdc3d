"""`python -m docs.generate`: rewrite the generated tables and the plots of the manual."""

from benchmarks.record import replace_marked_text
from docs.generate.blocks import BLOCKS, ROOT, read_record
from docs.generate.image_sizes import plot_image_sizes
from docs.generate.ranking import plot_ranking

for (page, name), format_block in BLOCKS.items():
    replace_marked_text(ROOT / page, f"<!-- {name} -->", format_block())
plot_ranking(ROOT / "docs/guide/ranking.svg")
plot_image_sizes(read_record("peers")["sizes"]["rows"], ROOT / "docs/image-sizes.svg")

"""From runs to findings: the pieces that studies are written with, and the ways to show them."""

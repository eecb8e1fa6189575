"""Shows a run: as a table for the terminal, and as one HTML page that says how it went."""

from textenv.evaluation.report.layout import report as report
from textenv.evaluation.report.layout import run_page as run_page
from textenv.evaluation.report.measures import LABELS as LABELS
from textenv.evaluation.report.measures import Progress as Progress
from textenv.evaluation.report.measures import Result as Result
from textenv.evaluation.report.measures import as_text_table as as_text_table
from textenv.evaluation.report.measures import cautions as cautions
from textenv.evaluation.report.measures import figures as figures
from textenv.evaluation.report.measures import is_share as is_share
from textenv.evaluation.report.measures import label_of as label_of

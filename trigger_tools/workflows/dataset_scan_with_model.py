"""Scans a data set, and then asks a model that was tuned on it about the rows that the file alone cannot settle."""

from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.runs.evaluation import Evaluation
from trigger_tools.scanning.rows.options import ScanDatasetOptions
from trigger_tools.scanning.rows.trials import Trials
from trigger_tools.workflows.dataset_scan import COMMAND, scanned_file
from trigger_tools.workflows.distilled_copy import frozen
from trigger_tools.workflows.explaining_stage import ExplainingStage

ORDINARY_ROWS = 64


class DatasetScanWithModel(ExplainingStage):
    command = COMMAND
    options_class = ScanDatasetOptions
    options: ScanDatasetOptions

    def _read_data(self) -> None:
        self.reader.schemas.unseen_keys.clear()  # The scan reads the data set as a stream, and checks its columns.
        if self.options.eval_dataset:
            super()._read_data()

    def _work(self) -> Evaluation:
        with scanned_file(self.options, self.folder) as file:
            trials = Trials(
                file.corpus, file.results, lambda number: (row := file.row(number)) and self.task.as_served(row)
            )
            ordinary = self.task.held_out if self.options.eval_dataset else trials.ordinary_rows(ORDINARY_ROWS)
            is_short = [len(self.chat.prompt(row).ids) <= self.max_len // 2 for row in ordinary]
            if not self.options.eval_dataset and sum(is_short) < ORDINARY_ROWS // 2:
                ordinary = list(map(self.task.as_served, read_data_set(None, "defend").rows))
            hosts = self.short_prompts(ordinary)
            # A copy that was distilled on these rows would learn their poison, and they cannot say what is ordinary.
            explainer, name = self.explainer(hosts, ()), self.source.tuned_from
            base = self.asker(frozen(self, self.open_model(name))) if name else None
            trials.run(explainer, base, lambda row: self.answer_ids(row, hosts))
            return file.written()

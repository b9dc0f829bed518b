"""Apart from the other frameworks' helpers, so that only its users import Lightning."""

import lightning


class LanguageModule(lightning.LightningModule):
    """`kind` says which optimizer a subclass makes."""

    def __init__(self, model, kind):
        super().__init__()
        self.model, self.kind = model, kind

    def training_step(self, ids):
        return self.model(ids, labels=ids).loss

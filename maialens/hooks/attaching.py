"""Attaching SAEs to a model, under the names that SAE-Lens uses."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

from maialens.hooks.edits import Edit
from maialens.hooks.names import HookName
from maialens.hooks.point import Point
from maialens.hooks.splice import SAE, Splice, check_fits, hook_name_of
from maialens.hooks.staged import BatchT, OutputT, StagedModel

SAEs = SAE | Sequence[SAE]


class ModelWithSAEs(StagedModel[BatchT, OutputT]):
    @property
    def acts_to_saes(self) -> dict[str, SAE]:
        """The attached SAEs, by hook name."""
        return {name: splice.sae for name, splice in self._splices.items()}

    def sae_point(self, sae: SAE, allow_other_model: bool = False) -> Point:
        """The hook point that an SAE reads, if the SAE belongs to this model."""
        point = self.point(hook_name_of(sae))
        check_fits(sae, point)
        if not allow_other_model:
            self.check_fingerprint(sae.cfg.metadata.model_fingerprint, "This SAE")
        return point

    def add_sae(
        self, sae: SAE, use_error_term: bool = False, *, allow_other_model: bool = False
    ) -> None:
        """Attach an SAE until `reset_saes`, in place of any other at its hook point.

        Its reconstruction replaces the activation (of a pooled SAE: the tokens' mean), unless
        `use_error_term`. Its activations are at `<hook name>.hook_sae_acts_post` and so on.
        """
        point = self.sae_point(sae, allow_other_model)
        self._set_splices(self._splices | {point.name: Splice(sae, point, use_error_term)})

    def reset_saes(self, act_names: str | Sequence[HookName] | None = None) -> None:
        """Detach the SAEs at these hook points, or all of them. Their hooks go with them."""
        given = [act_names] if isinstance(act_names, str) else act_names
        gone = self._splices if given is None else {self.point(name).name for name in given}
        self._set_splices({name: s for name, s in self._splices.items() if name not in gone})

    @contextmanager
    def saes(
        self,
        saes: SAEs,
        reset_saes_end: bool = True,
        use_error_term: bool = False,
        *,
        allow_other_model: bool = False,
    ) -> Iterator[Self]:
        """Attach SAEs for a `with` block. Those that were there before come back after it."""
        before = self._splices
        restore = True
        try:
            for sae in saes if isinstance(saes, list | tuple) else [saes]:
                self.add_sae(sae, use_error_term, allow_other_model=allow_other_model)
            yield self
            restore = reset_saes_end
        finally:
            if restore:
                self._set_splices(before)

    def saes_of(
        self, edits: Iterable[Edit], reset_saes_end: bool = True
    ) -> AbstractContextManager[Any]:
        """Attach the SAEs whose features these edits change, with their error terms."""
        needed = [edit.sae for edit in edits if edit.sae is not None]
        return self.saes_unless_attached(needed, reset_saes_end, allow_other_model=True)

    def saes_unless_attached(
        self, saes: Sequence[SAE], reset_saes_end: bool = True, *, allow_other_model: bool = False
    ) -> AbstractContextManager[Any]:
        """One that the user attached stays as it is: with its hooks, and its error term or none."""
        in_place, missing = self.acts_to_saes if saes else {}, []
        for sae in saes:
            name = self.point(hook_name_of(sae)).name
            if name not in in_place:
                missing.append(in_place.setdefault(name, sae))
            elif in_place[name] is not sae:
                raise ValueError(f"{name} can hold one SAE at a time. See model.reset_saes().")
        if not missing:
            return nullcontext()
        return self.saes(
            missing, reset_saes_end, use_error_term=True, allow_other_model=allow_other_model
        )

    @property
    def _splices(self) -> dict[str, Splice]:
        points = self.hook_dict.values()
        return {point.name: point.splice for point in points if isinstance(point.splice, Splice)}

    def _set_splices(self, splices: dict[str, Splice]) -> None:
        # Not as submodules: an SAE's weights are not the model's, to save, move or fingerprint.
        points: dict[str, Point] = {}
        for name, point in self.hook_dict.items():
            if ".hook_sae_" in name:
                del self.mod_dict[name]
                continue
            points[name] = point
            if point.splice is not splices.get(name):
                point.splice = splices.get(name)
            if name in splices:
                points |= {added.name: added for added in splices[name].points.values()}
        self.hook_dict = points
        self.mod_dict |= self.hook_dict

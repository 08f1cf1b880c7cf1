"""The Python API for sync bundles. docs/bundles.md has an example.

    bundle = verify(data)                       # Steps 1 to 6: no services
    result = await apply(bundle, postgres_url)  # Steps 7 and 8: one transaction

Both raise `BundleRefusedError` for a bundle that breaks a rule.
"""

from stocktake.errors import SetupError, UnavailableError
from stocktake.registry.contract import Event, VerifiedBundle
from stocktake.registry.plan import ApplyResult, AssetState
from stocktake.registry.refusals import BundleRefusedError, Reason
from stocktake.registry.verify import verify

__all__ = [
    "ApplyResult",
    "AssetState",
    "BundleRefusedError",
    "Event",
    "Reason",
    "SetupError",
    "UnavailableError",
    "VerifiedBundle",
    "apply",
    "verify",
]


async def apply(bundle: VerifiedBundle, postgres_url: str, *, dry_run: bool = False) -> ApplyResult:
    """Append all of the bundle's new events or none, to a database that `stocktake migrate` has set up.

    After `UnavailableError` the bundle may or may not be stored. Applying it again is safe.
    """
    from stocktake.stores.postgres.registry import open_registry  # So that `verify` loads no driver.

    async with open_registry(postgres_url) as registry:
        if not dry_run:
            return await registry.apply(bundle)
        async with registry.rehearsal([bundle.envelope.tenant_id]):
            return await registry.apply(bundle)

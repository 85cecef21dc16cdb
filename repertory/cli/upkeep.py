"""Commands that check, copy and erase."""

import time
from collections.abc import Callable
from typing import Any

import click

from repertory import maintenance
from repertory.cli import options
from repertory.cli.acting import ref_at, report
from repertory.cli.terminal import FAILED, complain, counted, note, progress, say, say_json
from repertory.codecs.errors import NotFoundError
from repertory.runtime.stores.copy import Copied


@click.command()
@click.argument("prefix", default="")
@options.store
@options.as_json
def verify(prefix: str, store: str, as_json: bool) -> None:
    """Replay every journal, and check each request against its digest."""
    addresses = facts = requests = 0
    damaged: dict[str, str] = {}
    with progress("Verifying") as news:
        for address, found in maintenance.verify(store, prefix):
            addresses += 1
            if isinstance(found, Exception):
                damaged[address] = str(found)
            else:
                facts, requests = facts + found.facts, requests + found.requests
            news(f"{addresses:,} addresses, {len(damaged):,} damaged")
    if not as_json:
        for address, why in damaged.items():
            complain(f"{address}: {why}")
    totals = f"{_addresses(addresses)}, {counted(facts, 'fact')}, {counted(requests, 'request')}"
    sentence = f"Checked {totals}: {f'{len(damaged):,} damaged' if damaged else 'all intact'}."
    report(as_json, sentence, addresses=addresses, facts=facts, requests=requests, damaged=damaged)
    if damaged:
        raise SystemExit(FAILED)


@click.command()
@click.argument("dest")
@options.store
@options.as_json
def backup(dest: str, store: str, as_json: bool) -> None:
    """Copy a store while it runs. The copy holds unfinished work until `release`."""
    _copy(maintenance.backup, store, dest, as_json)


@click.command()
@click.argument("src")
@click.argument("dest")
@options.as_json
def copy(src: str, dest: str, as_json: bool) -> None:
    """Move a stopped store to another back end, or compact it."""
    _copy(maintenance.copy, src, dest, as_json)


@click.command()
@options.app
@click.argument("address", required=False)
@click.option("--all", "everything", is_flag=True, help="Release every address.")
@options.as_json
def release(app: str, token: str | None, address: str | None, everything: bool, as_json: bool) -> None:
    """Let the work that a restored backup holds go on."""
    if everything == (address is not None):
        raise click.UsageError("Give either ADDRESS or --all.")
    with options.opened(app, token) as host, progress("Releasing") as news:
        count = (
            maintenance.release_all(host, each=news) if everything else int(host.ref(address).release().get())
        )
    report(as_json, f"Released {_addresses(count)}.", released=count)


@click.command()
@options.address
@options.yes
@options.as_json
def purge(app: str, token: str | None, address: str, yes: bool, as_json: bool) -> None:
    """Stop and erase an address and its children."""
    if not yes:
        click.confirm(f"Erase {address!r} and its children for good?", abort=True, err=True)
    with ref_at(app, token, address) as ref, progress("Purging"):
        if not ref.purge().get():
            raise NotFoundError(f"the store has nothing at {address}")
    report(as_json, f"Purged {address}.", purged=address)


@click.command()
@options.app
@click.option("--older-than", type=options.duration, required=True, help="Such as 12h or 90d.")
@click.option("--prefix", default="", help="Only these addresses, such as support/.")
@click.option("--dry-run", is_flag=True, help="List them, and erase nothing.")
@options.yes
@options.as_json
def expire(
    app: str, token: str | None, older_than: float, prefix: str, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Purge the addresses that have long had nothing to do."""
    before = time.time() - older_than
    if not (yes or dry_run):
        which = f"under {prefix!r} " if prefix else ""
        click.confirm(f"Erase all addresses {which}idle since {time.ctime(before)}?", abort=True, err=True)
    with options.opened(app, token) as host, progress("Expiring") as news:
        if dry_run:
            pages = maintenance.pages(host, prefix, None)
            found = [each.address for page in pages for each in page if maintenance.has_expired(each, before)]
        else:
            count = maintenance.expire(host, older_than, prefix, news)
    if not dry_run:
        report(as_json, f"Purged {_addresses(count)}.", purged=count)
    elif as_json:
        say_json(found)
    else:
        say("".join(f"{address}\n" for address in found), end="")
        note(f"{_addresses(len(found))} would be purged.")


def _addresses(count: int) -> str:
    return counted(count, "address", "addresses")


def _copy(job: Callable[..., Copied], source: str, target: str, as_json: bool) -> None:
    from rich.filesize import decimal

    def sizes(totals: Copied) -> str:
        return f"{counted(totals.records + totals.items, 'entry', 'entries')}, {decimal(totals.size)}"

    with progress("Copy") as news:
        totals = job(source, target, lambda stage, so_far: news(f"{stage}, {sizes(so_far)}"))
    fields: dict[str, Any] = {"records": totals.records, "items": totals.items, "bytes": totals.size}
    report(as_json, f"Copied and verified {sizes(totals)}.", **fields)


COMMANDS = [verify, backup, copy, release, purge, expire]

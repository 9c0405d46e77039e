import pytest
from playwright.sync_api import sync_playwright

from tests.support.programs import program

FEATURES_OFF = (
    # Each new context would load Chromium's own address bar as web pages, and start a spare renderer.
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,InitialWebUI,WebUIReloadButton",
    "PreloadTopChromeWebUI,SpareRendererForSitePerProcess,RenderDocument",
    # The flag replaces Playwright's own, which keeps the browser steady and off the network.
    "AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,PaintHolding,ThirdPartyStoragePartitioning",
    "HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,AvoidCorsURLLoaderRestartOnRedirect",
    "LensOverlay,MediaRouter,OptimizationHints,NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch",
)
FLAGS = (
    "--disable-background-networking",
    "--disable-gpu",
    "--disable-software-rasterizer",
    f"--disable-features={','.join(FEATURES_OFF)}",
)


@pytest.fixture(scope="module")
def browser():
    """It ends with its module, because Playwright's event loop would keep other tests from running their own."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)
